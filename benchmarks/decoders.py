"""SmolLM2 as ONNX files, and a loop that generates with any such file in either runtime."""

import logging
import subprocess
import sys
from functools import partial

import models
import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD_SIZE = 64


def _build(precision, path):
    from huggingface_hub.constants import HF_HUB_CACHE

    options = "-m", MODEL, "-p", precision, "-e", "cpu", "-o", path.parent, "-c", HF_HUB_CACHE
    builder = sys.executable, "-m", "onnxruntime_genai.models.builder"
    command = [*builder, *options, "--extra_options", "hf_token=false"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _quantize(path):
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    options = {"DefaultTensorType": 1}  # onnx cannot infer types through onnxruntime's ops.
    quantization.quantize_dynamic(decoder_path("f32"), path, ["MatMul"], extra_options=options)


WRITERS = {"f32": partial(_build, "fp32"), "int8": _quantize, "int4": partial(_build, "int4")}


def decoder_path(name):
    return models.cached(f"smollm2-{name}", WRITERS[name])


def prose(length):
    """Returns the first tokens of a chapter of Python's manual."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)(" ".join(topics["objects"].split())).input_ids[
        :length
    ]


class Decoder:
    """Runs a prompt and then tokens. With a `capacity`, past and present share their buffers."""

    def __init__(self, library, session, capacity=0):
        self.session, self.length, self.binding = session, 0, None
        inputs = {x.name: x for x in session.get_inputs()}
        self.has_positions = "position_ids" in inputs
        pasts = [name for name in inputs if name.startswith("past_key_values")]
        self.outputs = ["logits", *(x.replace("past_key_values", "present") for x in pasts)]
        shape = 1, inputs[pasts[0]].shape[1], capacity, HEAD_SIZE
        self.empty = {name: np.zeros(shape, np.float32) for name in pasts}
        self.row_bytes = len(pasts) * shape[1] * HEAD_SIZE * 4
        if capacity:
            self.binding = session.io_binding()
            self.binding.bind_output("logits")
            for (past, cache), present in zip(self.empty.items(), self.outputs[1:], strict=True):
                value = library.OrtValue.ortvalue_from_numpy(cache)
                self.binding.bind_ortvalue_input(past, value)
                self.binding.bind_ortvalue_output(present, value)

    def start(self, tokens):
        self.length, self.pasts = 0, self.empty
        return self.extend(tokens)

    def extend(self, tokens):
        """Returns the logits that follow each of the tokens."""
        start, self.length = self.length, self.length + len(tokens)
        feeds = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, self.length), int)}
        if self.has_positions:
            feeds["position_ids"] = np.arange(start, self.length)[None]
        if self.binding is None:
            logits, *presents = self.session.run(self.outputs, feeds | self.pasts)
            self.pasts = dict(zip(self.pasts, presents, strict=True))
            return logits[0]
        for name, array in feeds.items():
            self.binding.bind_cpu_input(name, array)
        self.binding.bind_output("logits")
        self.session.run_with_iobinding(self.binding)
        return self.binding.get_outputs()[0].numpy()[0]

    def greedy(self, prompt):
        """Yields the likeliest tokens, without end."""
        logits = self.start(prompt)
        while True:
            yield (token := int(logits[-1].argmax()))
            logits = self.extend([token])

    def perplexity(self, tokens):
        logits = self.start(tokens)[:-1]
        logits -= logits.max(-1, keepdims=True)
        chosen = logits[np.arange(len(logits)), tokens[1:]]
        return float(np.exp(np.mean(np.log(np.exp(logits).sum(-1)) - chosen)))
