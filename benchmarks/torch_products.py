"""Times single products in fusec and in torch, to calibrate `fusec/frontends/torch/placement.py`.

python benchmarks/torch_products.py [PATTERN]
"""

import re
import sys
import time
from functools import partial

import torch

from fusec.stopwatch import seconds_per_call

aten = torch.ops.aten
MATMULS = [(1, 768, 768), (8, 512, 1000), (32, 768, 768), (1024, 384, 1536), (1024, 384, 8192)]
CONVOLUTIONS = [
    # Channels, outputs, window, stride, length, groups.
    (3, 64, 7, 2, 224, 1),
    (64, 64, 3, 1, 56, 1),
    (64, 128, 3, 2, 56, 1),
    (256, 256, 3, 1, 14, 1),
    (512, 512, 3, 1, 7, 1),
    (64, 256, 1, 1, 56, 1),
    (1024, 256, 1, 1, 14, 1),
    (256, 512, 1, 2, 56, 1),
    (24, 144, 1, 1, 56, 1),
    (144, 144, 3, 1, 56, 144),
    (96, 96, 3, 2, 112, 96),
    (96, 96, 7, 1, 28, 96),
    (104, 104, 3, 1, 28, 13),
    (256, 256, 3, 1, 14, 32),
    (512, 512, 3, 1, 14, 32),
    (256, 256, 3, 1, 14, 4),
]


def _image(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


def _gradient(geometry, wanted, dy, x, weight):
    return aten.convolution_backward(dy, x, weight, None, *geometry, wanted)[wanted.index(True)]


def _convolutions(case, x, weight, geometry, new):
    yield f"conv y {case}", lambda x, w: aten.convolution(x, w, None, *geometry), (x, weight)
    dy = new(*aten.convolution(x, weight, None, *geometry).shape)
    for name, wanted in {"dx": [True, False, False], "dw": [False, True, False]}.items():
        yield f"conv {name} {case}", partial(_gradient, geometry, wanted), (dy, x, weight)


def cases():
    for rows, inner, columns in MATMULS:
        x, weight, dy = (torch.randn(s) for s in ((rows, inner), (columns, inner), (rows, columns)))
        for name, operands in {"y": (x, weight.t()), "dx": (dy, weight), "dw": (dy.t(), x)}.items():
            yield f"mm {name} {rows}x{inner}x{columns}", torch.mm, operands
    for case in CONVOLUTIONS:
        channels, outputs, window, stride, length, groups = case
        x = _image(8, channels, length, length)
        weight = torch.randn(outputs, channels // groups, window, window)
        geometry = [stride] * 2, [window // 2] * 2, [1, 1], False, [0, 0], groups
        yield from _convolutions(case, x, weight, geometry, _image)
    volume, weight = torch.randn(2, 32, 16, 16, 16), torch.randn(64, 32, 3, 3, 3)
    geometry = [1] * 3, [1] * 3, [1] * 3, False, [0] * 3, 1
    yield from _convolutions("over a volume", volume, weight, geometry, torch.randn)
    for length in (128, 512, 2047, 8192):
        q, k, v, dy = torch.randn(4, max(1024 // length, 1), length, 6, 64).transpose(2, 3)
        forward = aten._scaled_dot_product_flash_attention_for_cpu
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        for causal in (False, True):
            options = {"dropout_p": 0.0, "is_causal": causal}
            yield f"attention y {length} {causal=}", partial(forward, **options), (q, k, v)
            saved = dy, q, k, v, *forward(q, k, v, **options)
            yield f"attention dx {length} {causal=}", partial(backward, **options), saved


def main():
    for title, function, operands in cases():
        if not re.search("".join(sys.argv[1:]), title):
            continue
        times = []
        for place in ("torch", "fusec"):
            torch.compiler.reset()
            run = torch.compile(function, backend="fusec", options={"products": place})
            started = time.perf_counter()
            run(*operands)
            first = time.perf_counter() - started
            times.append(seconds_per_call(partial(run, *operands), 0.1))
        cells = f"torch {times[0] * 1e3:6.2f} ms", f"fusec {times[1] * 1e3:6.2f} ms"
        print(f"{title:38}", *cells, f"{times[0] / times[1]:.2f}x", f"first call {first:.1f} s")


if __name__ == "__main__":
    main()
