"""Times int8 encoders and CNNs in fusec, onnxruntime and OpenVINO, and measures their errors.

    python benchmarks/low_precision.py [--only PATTERN] [--every-form] [--peers NAME ...]

onnxruntime's quantiser writes the files, once, into `FUSEC_MODELS_DIR`. It needs Linux and the
`bench` extra. docs/precision.md explains the forms and the columns.
"""

import itertools
import logging
from functools import partial
from types import SimpleNamespace

import inference
import models
import numpy as np

from fusec.stopwatch import format_seconds

FORMS = [
    "-".join(each)
    for each in itertools.product(
        ["dynamic-u8", "qdq-u8", "qdq-s8", "operator-u8", "operator-s8"], ["tensor", "channel"]
    )
]
"""Each is a format, the type of the activations, and what a weight has a scale for."""
TEXTS, IMAGES = [(1, 23), (1, 187), (7, 101)], [(1, 224), (3, 224)]
TEXT_FORMS = ["dynamic-u8-tensor", "qdq-s8-channel", "operator-u8-tensor"]
IMAGE_FORMS = ["qdq-s8-channel", "operator-u8-tensor"]
CASES = {
    "minilm": (TEXTS, TEXT_FORMS),
    "bert-small": (TEXTS, TEXT_FORMS),
    "resnet-50": (IMAGES, IMAGE_FORMS),
    "mobilenet": (IMAGES, IMAGE_FORMS),
}


def _quantize(model, form, path):
    import onnx
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    kind, activations, scales = form.split("-")
    types = {"u8": quantization.QuantType.QUInt8, "s8": quantization.QuantType.QInt8}
    source, per_channel = onnx.load(models.model_path(model)), scales == "channel"
    if per_channel and source.opset_import[0].version < 13:
        source = onnx.version_converter.convert_version(source, 13)
    if kind == "dynamic":
        quantization.quantize_dynamic(source, path, per_channel=per_channel)
        return
    sizes, _ = CASES[model]
    samples = (models.feeds(model, *size) for size in sizes)
    quantization.quantize_static(
        source,
        path,
        SimpleNamespace(get_next=lambda: next(samples, None)),
        quantization.QuantFormat["QDQ" if kind == "qdq" else "QOperator"],
        # Eight bits cannot hold an attention mask beside the scores that it is added to.
        op_types_to_quantize=["MatMul"] if sizes is TEXTS else None,
        per_channel=per_channel,
        activation_type=types[activations],
    )


def quantized_path(model, form):
    return models.cached(f"{model}-{form}", partial(_quantize, model, form))


def _exact(model, sizes):
    """Returns the float32 model's results."""
    runtime = inference.Runtime("onnxruntime", 1)
    runtime.run = runtime.loader(models.model_path(model))
    return [runtime.prepare(models.feeds(model, *size)) for size in sizes]


def measure(model, form, sizes, options):
    """Prints a row for each size, and yields its speed-up."""
    path, exact, processes = quantized_path(model, form), _exact(model, sizes), {}
    try:
        print(f"{model} {form}, first result:", end="")
        for name in ("fusec", *options.peers):
            processes[name] = inference.start(name, options)
            try:
                seconds, _ = processes[name].ask("load", path, models.feeds(model, *sizes[0]))
            except RuntimeError:
                if name == "fusec":
                    raise
                processes.pop(name).process.kill()  # OpenVINO lacks some of onnxruntime's ops.
                print(f"   {name} cannot load it", end="")
            else:
                print(f"   {name} {format_seconds(seconds)}", end="")
        print()
        for size, wanted in zip(sizes, exact, strict=True):
            results = [p.ask("prepare", models.feeds(model, *size)) for p in processes.values()]
            errors = [np.linalg.norm(y - wanted) / np.linalg.norm(wanted) for y in results]
            times = inference.median_times(processes, options)
            speedup = min(times[1:], default=np.nan) / times[0]
            cells = (
                f"{name} {format_seconds(seconds):>8} (error {error:.3f})"
                for name, seconds, error in zip(processes, times, errors, strict=True)
            )
            share = processes["fusec"].ask("floor") / times[0]
            ratios = f"{speedup:.2f}x", f"{share:.0%} of the floor"
            print(f"  {size[0]}x{size[1]:<5}", *cells, *ratios, sep="   ", flush=True)
            yield speedup
    finally:
        for each in processes.values():
            each.process.kill()


def main():
    parser = inference.argument_parser(__doc__, "minilm qdq-s8-channel 1x23")
    parser.add_argument("--every-form", action="store_true", help=f"all of {', '.join(FORMS)}")
    options = parser.parse_args()
    inference.use_cores(options.threads)
    speedups = []
    for model, (sizes, forms) in CASES.items():
        for form in FORMS if options.every_form else forms:
            if chosen := inference.chosen_sizes(options, f"{model} {form}", sizes):
                speedups += measure(model, form, chosen, options)
    inference.print_summary(options, speedups)


if __name__ == "__main__":
    main()
