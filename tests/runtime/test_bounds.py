"""Kernels stay inside their arguments, results, temporaries and scratch, at every tail length."""

import mmap
from dataclasses import replace

import numpy as np
import pytest
from guard_pages import guarded, guarded_buffers
from support import as_tuple, assert_same

import fusec
from fusec import nn
from fusec.targets.cpu import description, processors
from fusec.targets.cpu.description import default_cpu


def moves(x, out):
    out[...] = x[::-1] + np.pad(x, ((2, 0), (0, 0)))[:-2]
    return x[::2] + 1, np.ascontiguousarray(x.T), np.concatenate([x, x[1:]]) > 3


def reductions(x, out):
    out[...] = nn.barrier(x - x.max(1, keepdims=True))
    return x.max(), x.sum(0), x.argmax(1), np.cumsum(x, 0)


def products(x, out):
    return x @ x[:3].T, x.T @ x


PROGRAMS = {each.__name__: each for each in (moves, reductions, products)}
TAILS = [(n, 1) for n in range(4, 135)] + [(n, 3) for n in range(4, 135)]
TAILS += [(4 + n % 17, n) for n in range(129, 129 + 131)]
"""Rows of over 128 elements have a symbolic length, so they share their kernels."""


CASES = [("moves", "float32", 256), ("reductions", "uint8", 512), ("products", "float32", 128)]


@pytest.mark.parametrize(("name", "dtype", "vector_bits"), CASES, indirect=["vector_bits"])
def test_every_tail_length(schedule_for, name, dtype, vector_bits):
    *near, _ = (target := default_cpu()).cache_bytes
    schedule_for(replace(target, cache_bytes=(*near, 2048)))  # So that these sizes are streamed.
    jitted = fusec.jit(function := PROGRAMS[name])
    for shape in TAILS:
        x = (np.arange(np.prod(shape)) % 7).astype(dtype).reshape(shape)
        expected = *as_tuple(function(x, out := np.zeros_like(x))), out
        for at_end in (False, True):
            arguments = guarded(x, at_end), guarded(np.zeros_like(x), at_end)
            with guarded_buffers(jitted, at_end):
                assert_same((*as_tuple(jitted(*arguments)), arguments[1]), expected)


@pytest.mark.parametrize("at_end", [False, True])
def test_every_buffer_of_a_call_is_guarded(at_end):
    """Or else the test above would prove nothing about those that fusec allocates."""
    jitted = fusec.jit(lambda x: nn.barrier(x + 1) * 2)
    with guarded_buffers(jitted, at_end) as leased:
        result = jitted(np.ones(1001, "f4"))
    temporary = leased[-1]
    assert (temporary.view("f4") == 2).all()
    for buffer in (result, temporary):
        assert (buffer.ctypes.data + buffer.nbytes * at_end) % mmap.PAGESIZE == 0


def test_an_edge_that_leaves_a_register_empty(schedule_for, monkeypatch):
    """LLVM 22 loaded that register without its mask, which ends the process here."""
    if not description.is_x86() or description.host().vector_bits < 256:
        pytest.skip("it needs AVX2")
    schedule_for(processors.AVX2)
    monkeypatch.setattr(description, "processor", lambda: ("x86-64-v3", ""))
    text = """!t = tensor<1x6x22x26xf32>
    func.func @main(%dy: !t) -> !t {
      %dx = nn.avg_pool_grad %dy, %dy {size = [3, 3], stride = [1, 1], before = [1, 1],
                                       after = [1, 1], counts_padding = true}
      func.return %dx : !t
    }"""
    dy = (np.arange(22 * 26 * 6, dtype="f4") % 7 * 9).reshape(1, 22, 26, 6).transpose(0, 3, 1, 2)
    padded = np.pad(dy / 9, [(0, 0), (0, 0), (1, 1), (1, 1)])
    expected = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3)).sum((4, 5))
    np.testing.assert_array_equal(fusec.compile(text, policy="all")(guarded(dy, True)), expected)
