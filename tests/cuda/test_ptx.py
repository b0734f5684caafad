"""What NVIDIA's compiler and assembler make of the kernels. None of this needs a GPU."""

import re

import numpy as np
import pytest
import random_programs
from cuda_on_cpu import idle_device, install_device
from support import EXAMPLES, record, run_python
from xdsl.context import Context

import fusec
from fusec import nn
from fusec.dialects.parsing import parse
from fusec.lowering.calls import kernels
from fusec.pipelines import Fuse, LowerToCuda
from fusec.programs import cuda_dispatch
from fusec.targets.cuda import toolkit
from fusec.targets.cuda.compiler import assemble, machine_code, to_ptx
from fusec.targets.cuda.emitter import emit_kernel

HOPPER = (9, 0)


def lowered(function):
    module = parse(str(function))
    for pipeline in (Fuse(), LowerToCuda()):
        pipeline.apply(Context(), module)
    return list(kernels(module).values())


@pytest.fixture
def for_arguments(monkeypatch):
    """Gives the kernels that a call gets, which know its strides and its rough sizes."""
    install_device(idle_device(), monkeypatch.setattr)
    emitted = record(monkeypatch, cuda_dispatch, "emit_kernel")

    def call(function, *arguments):
        emitted.clear()
        fusec.jit(function, target="cuda")(*arguments)
        return [kernel for (kernel,) in emitted]

    return call


def checked_ptx(kernel, capability=HOPPER):
    ptx = to_ptx(emit_kernel(kernel), kernel.threads, capability)
    _, account = assemble(ptx, capability)
    assert ".local" not in ptx
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", account)) == {"0"}
    assert not re.search(r"\.ftz|\.approx|\bfma\b", ptx) or re.search(r"math\.|remf", str(kernel))
    assert not re.search(r"\b(add|sub|mul)\.f(32|64)", ptx), "the assembler could contract these"
    # Huge angles are reduced in float64.
    if not re.search(r"f64|math\.(sin|cos|tan)", str(kernel)):
        assert ".f64" not in ptx
    return ptx


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.mlir")), ids=lambda path: path.stem)
def test_example(path):
    for kernel in lowered(path.read_text()):
        assert ".entry" in checked_ptx(kernel)


@pytest.mark.parametrize("seed", range(3000, 3060))
def test_random_program(for_arguments, seed):
    drawn = random_programs.Program(seed)
    for kernel in for_arguments(drawn.function(), *drawn.arguments(), 0.5, 3):
        assert ".entry" in checked_ptx(kernel)


BLOCKS = {
    "gelu": lambda x: nn.gelu(x + x[0]),
    "softmax": nn.softmax,
    "layer norm": lambda x: nn.layer_norm(x, x[0], x[1]),
    "sums": lambda x: (x.sum(0), x.sum()),
    "transpose": lambda x: x[:1024].T + x[:1024],
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", BLOCKS)
def test_common_blocks_use_wide_accesses_narrow_indices_and_no_float64(for_arguments, name, dtype):
    found = for_arguments(BLOCKS[name], np.zeros((8192, 1024), dtype))
    ptx = [checked_ptx(kernel) for kernel in found]
    assert re.search(r"ld\.global\.nc\.v4\.[fub]32", ptx[0])
    assert not re.search(r"(ld|st)\.global\S*\.v4\.[fub]16", ptx[0])
    assert {kernel.index_bits for kernel in found} == {32}
    # A mean divides by a size, which is converted once for each row.
    assert not re.search(r"\b(add|mul|fma)\.rn\.f64", "".join(ptx))


@pytest.mark.parametrize("length", [1000, 4096, 16_384])
def test_a_row_is_read_once_and_stays_in_registers(for_arguments, length):
    (kernel,) = for_arguments(nn.softmax, np.zeros((1000, length), np.float32))
    ptx = checked_ptx(kernel)
    assert len(kernel.body.args) == 2
    assert ptx.count("ld.global") == ptx.count("st.global")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [8192, 8191, 16_384])
def test_the_longest_rows_in_registers_do_not_spill(for_arguments, length, dtype):
    def gradient(dy, x, gamma):
        normalized, h = nn.layer_norm(x), dy * gamma
        inner = (
            h - h.mean(-1, keepdims=True) - normalized * (h * normalized).mean(-1, keepdims=True)
        )
        return np.tanh(inner), (dy * normalized).sum(0), dy.sum(0)

    x = np.zeros((200, length), dtype)
    for kernel in for_arguments(gradient, x, x.copy(), x[0]):
        assert ".entry" in checked_ptx(kernel)


@pytest.mark.parametrize("function", [lambda x: x + 1 > x, lambda x: x * x >= 0])
def test_nvvm_does_not_assume_that_integers_never_wrap(for_arguments, function):
    (kernel,) = for_arguments(function, np.zeros(100, np.int64))
    assert "ld.global" in checked_ptx(kernel)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_nvvm_does_not_lose_the_sign_of_a_zero_in_a_minimum(for_arguments, dtype):
    (kernel,) = for_arguments(lambda x: np.where(x < 0, x, 0), np.zeros(100, dtype))
    assert not re.search(r"\b(min|max)\.(NaN\.)?f", checked_ptx(kernel))


def test_an_unknown_generation_is_refused(for_arguments):
    (kernel,) = for_arguments(np.negative, np.zeros(100))
    with pytest.raises(fusec.FusecError, match=r"compute capability 6\.1 is not one of"):
        checked_ptx(kernel, (6, 1))


def test_many_totals_fit_shared_memory_and_registers(for_arguments):
    x = np.zeros((64, 8192), np.float32)
    for kernel in for_arguments(lambda x: tuple((x + n).sum(0) for n in range(10)), x):
        assert ".shared" in checked_ptx(kernel)


def test_indices_are_wide_where_they_might_not_fit(for_arguments):
    x = np.zeros(1 << 16, np.float32)
    found = for_arguments(lambda a, b: (a[:, None] * b).max(), x, x)
    assert found[0].index_bits == 64
    unknown = (EXAMPLES / "fill_mul_scale.mlir").read_text()
    assert [kernel.index_bits for kernel in lowered(unknown)] == [64]


@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (10, 0), (12, 0)])
def test_other_generations(for_arguments, capability):
    (kernel,) = for_arguments(nn.softmax, np.zeros((100, 1000), np.float16))
    assert f".target sm_{capability[0]}{capability[1]}" in checked_ptx(kernel, capability)


def test_numpy_may_lack_a_name_that_numba_cuda_reads_late(monkeypatch):
    toolkit.numba_cuda()
    monkeypatch.delitem(vars(np), "row_stack")
    toolkit.load("numba.cuda")
    assert np.row_stack is np.vstack


def test_a_cluster_is_refused_for_a_gpu_that_has_none(for_arguments):
    (kernel,) = for_arguments(nn.softmax, np.zeros((64, 50_000), np.float32))
    assert f".reqnctapercluster {kernel.cluster}" in checked_ptx(kernel)
    with pytest.raises(fusec.FusecError, match="needs clusters of blocks"):
        checked_ptx(kernel, (8, 0))


def test_the_assemblers_refusals_are_explained():
    with pytest.raises(fusec.FusecError, match=r"NVVM is newer.*nvidia-nvvm==\d+\.\d+\.\*"):
        assemble(".version 9.99\n.target sm_90\n.address_size 64\n", HOPPER)
    with pytest.raises(fusec.FusecError, match=r"could not assemble a kernel: .*nonsense"):
        assemble(".version 8.0\n.target sm_90\n.address_size 64\nnonsense", HOPPER)


def test_a_second_process_compiles_nothing():
    (kernel,) = lowered((EXAMPLES / "fill_mul_scale.mlir").read_text())
    image, entry = machine_code(emit_kernel(kernel), kernel.threads, HOPPER)
    assert image.startswith(b"\x7fELF") and entry.encode() in image
    script = f"""
        import sys
        from fusec.targets.cuda.compiler import machine_code
        print(machine_code({str(emit_kernel(kernel))!r}, {kernel.threads}, {HOPPER})[1])
        print("numba.cuda" in sys.modules)
    """
    assert run_python(script).split() == [entry, "False"]
