"""Each kind of kernel that the GPU schedule makes, run in numba's simulator and as compiled."""

from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import random_programs
from cuda_on_cpu import record_launches
from support import EXAMPLES, assert_close, assert_same, check_close, check_exact, record

import fusec
from fusec import nn
from fusec.programs import cuda_dispatch
from fusec.runtime.compare import mismatch
from fusec.targets.cuda.description import A100, GPUS, nearest_gpu
from fusec.targets.cuda.schedule import split
from fusec.targets.cuda.schedule.locals import Locals


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def centred_and_column_sums(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred, (centred * x).sum(0)


def reversed_weights(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights * weights[:, ::-1]


def rotate(x):
    first, second = np.split(x, 2, -1)
    return np.concatenate([-second, first], -1) * x


def scatter_rows(x):
    totals = np.zeros((7, x.shape[1]), x.dtype)
    np.add.at(totals, np.arange(len(x)) ** 2 % 7, x)
    return totals


# A function, the shapes of its arguments, and the launches that it takes.
KERNELS = {
    "vectors with a tail": (lambda x: x * 2 + 1, [(4099,)], 1),
    "shorter than a vector": (lambda x: x * 2 + 1, [(3,)], 1),
    "broadcast": (lambda x, bias: np.tanh(x + bias), [(9, 132), (132,)], 1),
    "stencil": (lambda u: np.pad(u, 1)[2:, :-2] - u[:, ::-1], [(17, 37)], 1),
    "pieces": (rotate, [(5, 64)], 1),
    "a row for each thread": (softmax, [(300, 5)], 1),
    "a row for part of a warp": (softmax, [(21, 50)], 1),
    "a row for a warp": (softmax, [(11, 500)], 1),
    "a row for several warps": (softmax, [(3, 1031)], 1),
    "a row for a cluster": (softmax, [(2, 17_004)], 1),
    "a row passed between a cluster's blocks": (reversed_weights, [(2, 17_001)], 1),
    "a row passed through shared memory": (reversed_weights, [(5, 260)], 1),
    "too few long rows": (lambda x: x - x.max(-1, keepdims=True), [(1, 133_003)], 3),
    "columns": (partial(softmax, axis=1), [(2, 37, 36)], 1),
    "column sums by many blocks": (lambda x: x.sum(0), [(2111, 20)], 2),
    "a whole sum by many blocks": (lambda x: (x.sum(), x.max(), np.abs(x).mean()), [(40_003,)], 2),
    "column totals carried along": (centred_and_column_sums, [(7, 132)], 2),
    "row and column sums": (lambda x: (x.sum(0), x.sum(1)), [(13, 140)], 2),
    "transposed": (lambda a, b: a.T + b, [(45, 70), (70, 45)], 1),
    "transposed in vectors": (lambda a, b: a.T + b, [(36, 132), (132, 36)], 1),
    "scan of rows": (lambda x: np.cumsum(x, 1), [(2, 2500)], 1),
    "scan of columns": (lambda x: np.cumsum(x, 0), [(70, 9)], 1),
    "scan of a few long rows": (lambda x: np.cumsum(x * 2, 1) - x, [(2, 9001)], 3),
    "scan of a few long columns": (lambda x: np.maximum.accumulate(x), [(701, 20)], 3),
    "scatter": (scatter_rows, [(150, 8)], 3),
    "product": (lambda a, b: a @ b + 1, [(5, 33), (33, 12)], 1),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_in_the_simulator(simulator, normal, name, monkeypatch):
    function, shapes, count = KERNELS[name]
    launches = record_launches(monkeypatch, simulator)
    check_close(function, *(normal(*shape) for shape in shapes))
    assert len(launches) == count


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_as_compiled_repeats_its_bits(gpu, normal, name):
    function, shapes, _ = KERNELS[name]
    arguments = [normal(*shape) for shape in shapes]
    check_close(function, *arguments)
    jitted = fusec.jit(function)
    assert_same(jitted(*arguments), jitted(*arguments))


@pytest.mark.huge
@pytest.mark.parametrize("name", KERNELS)
def test_kernel_on_many_blocks(gpu, normal, name):
    """Stretches the first axis of every argument that has that length."""
    function, shapes, _ = KERNELS[name]
    factor = 30_000_000 // np.prod(shapes[0])
    stretched = {shapes[0][0]: shapes[0][0] * factor}
    arguments = [normal(*(stretched.get(size, size) for size in shape)) for shape in shapes]
    jitted = fusec.jit(function)
    assert_close(jitted(*arguments), function(*(x.astype(np.float64) for x in arguments)), 4e-6)
    assert_same(jitted(*arguments), jitted(*arguments))


def centred(x):
    return x - x.mean(-1, keepdims=True)


@pytest.mark.parametrize(("function", "count"), [(centred, 0), (softmax, 1)])
def test_only_a_costly_row_is_kept_in_global_memory(gpu, function, count, monkeypatch):
    monkeypatch.setattr(cuda_dispatch, "nearest_gpu", lambda _: A100)  # It has no clusters.
    placed = record(monkeypatch, Locals, "drop_unread")
    fusec.jit(function).explain(np.empty((500, 17_004), np.float32))
    assert [len(each.scratch) for (each,) in placed] == [count]


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
@pytest.mark.parametrize("function", [centred, softmax, reversed_weights])
def test_rows_too_long_for_a_block(gpu, normal, capability, function, monkeypatch):
    if gpu.capability < capability:
        pytest.skip("this GPU has no clusters")
    monkeypatch.setattr(cuda_dispatch, "nearest_gpu", lambda _: nearest_gpu(capability))
    loads = record(monkeypatch, gpu, "load")
    check_close(function, normal(3, 17_004))
    assert (max(source.cluster for source, _ in loads) > 1) == (capability >= (9, 0))


def test_irregular_rows_loop_in_a_cluster(gpu, normal):
    def scaled(x, scale):
        return (x - x.mean((1, 2), keepdims=True)) * scale[:, None]

    check_close(scaled, normal(2, 7, 3001), normal(7))


@pytest.mark.parametrize("shape", [(8193,), (40_002,), (3, 10_243), (2999, 3), (2, 999, 40)])
def test_a_scan_in_parts_is_exact(gpu, shape, monkeypatch):
    x, axis = np.arange(np.prod(shape)).reshape(shape) % 7 - 2, int(np.argmax(shape))
    launches = record_launches(monkeypatch, gpu)
    check_exact(lambda x: np.cumsum(x, axis), x)
    assert len(launches) == 3
    check_exact(lambda x: np.minimum.accumulate(x[::-1] - np.cumsum(x, axis) // 9, axis), x)


def test_a_scan_in_parts_keeps_negative_zeros_and_works_in_place(gpu):
    def accumulate(x):
        x[...] = np.cumsum(x)

    x = np.full(20_001, -0.0, np.float32)
    x[[15_000, 19_000]] = 1, np.nan
    expected = np.cumsum(x)
    fusec.jit(accumulate)(x)
    assert_same(x, expected)


@pytest.mark.parametrize("columns", [(), (3,), (132,), (600,)])
@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.int8])
def test_a_scatter_updates_each_element_in_order(gpu, normal, columns, dtype):
    def add_and_assign(sums, lasts, at, rows):
        np.add.at(sums, at, rows)
        lasts[at] = rows

    at, rows = (normal(700) * 9).astype(int), (normal(700, *columns) * 30).astype(dtype)
    ours, theirs = ([np.ones((2100, *columns), dtype) for _ in range(2)] for _ in range(2))
    fusec.jit(add_and_assign)(*ours, at, rows)
    add_and_assign(*theirs, at, rows)
    assert_same(tuple(ours), tuple(theirs))
    at[-1] = 2100
    with pytest.raises(IndexError):
        fusec.jit(add_and_assign)(*ours, at, rows)


def test_a_histogram_of_integers_is_atomic(simulator, normal, monkeypatch):
    at, loads = np.abs(normal(600) * 3).astype(int), record(monkeypatch, simulator, "load")
    count = fusec.jit(lambda at: nn.segment_sum(np.ones_like(at), at, 20))
    assert_same(count(at), np.bincount(at, minlength=20))
    assert any("atomic_add" in source.text for source, _ in loads)


def test_a_filter_has_a_thread_for_each_result(gpu, normal, monkeypatch):
    x, w = np.rint(normal(1, 1, 370, 370)), np.rint(normal(1, 1, 5, 5))
    loads = record(monkeypatch, gpu, "load")
    assert_same(fusec.jit(nn.conv)(x, w), fusec.jit(nn.conv, target="cpu")(x, w))
    assert not any("shfl" in source.text for source, _ in loads)


@pytest.mark.parametrize("length", [45, 1500])
def test_a_flag_is_read_only_when_every_thread_has_raised_it(simulator, length):
    x = np.ones(length, np.float32)
    x[-5] = np.inf
    assert_same(fusec.jit(lambda x: nn.float_status(x))(x), np.ones(1, np.float32))


def test_one_element_may_have_any_stride(simulator):
    x = np.ones((1, 1), [("before", "u1"), ("x", "f4")])["x"]
    assert_same(fusec.jit(lambda x: x + 1)(x), x + 1)


@pytest.mark.parametrize("seed", range(1000, 1030))
def test_random_program_in_the_simulator(simulator, seed):
    random_programs.check(seed, ("profit", "all")[seed % 2], "cuda", most_elements=3000)


@pytest.mark.parametrize("seed", range(2010, 2040))
def test_random_program_as_compiled(gpu, seed):
    random_programs.check(seed, ("profit", "all")[seed % 2], "cuda")


@pytest.mark.parametrize("seed", range(3000, 3020))
def test_random_program_on_a_tiny_gpu(gpu, seed, monkeypatch):
    """Its few registers and short parts bring clusters and cut scans down to small arrays."""
    tiny = replace(nearest_gpu(gpu.capability), registers=2)
    monkeypatch.setitem(GPUS, tiny.name, tiny)
    monkeypatch.setattr(split, "LEAST_PER_PART", 128)
    random_programs.check(seed, ("profit", "all")[seed % 2], "cuda")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_accumulate_in_float32(simulator, dtype):
    x = np.ones((3, 4104), dtype)
    total = fusec.jit(lambda x: (x.sum(1, dtype=np.float32), x * x.mean(1, keepdims=True)))(x)
    assert_same(total[0], np.float32([4104] * 3))
    assert_same(total[1].astype(np.float32), np.ones(x.shape, np.float32))


def test_more_totals_than_shared_memory_holds_at_once(gpu, normal):
    x = np.rint(normal(2, 64, 2052))
    check_exact(lambda x: tuple((x + n).sum(1) for n in range(6)), x)


def test_a_table_of_tensors_is_one_launch(simulator, normal, monkeypatch):
    @fusec.jit
    def step(weights, gradients, rate):
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= rate * gradient

    shapes = [(3, 7), (130, 131), (64,), (5, 4), (2049,)]
    weights, gradients = ([normal(*shape) for shape in shapes] for _ in range(2))
    expected = [w - 0.5 * g for w, g in zip(weights, gradients, strict=True)]
    launches = record_launches(monkeypatch, simulator)
    step(weights, gradients, 0.5)
    assert_same(tuple(weights), tuple(expected))
    assert len(launches) == 1


def test_the_overflow_check_reads_all_tensors_in_one_launch(simulator, normal, monkeypatch):
    tensors = [normal(1 + 97 * n) for n in range(32)]
    tensors[0][0], tensors[17][-1] = np.nan, np.inf
    launches = record_launches(monkeypatch, simulator)
    assert fusec.compile(EXAMPLES / "float_status_addn.mlir")(*tensors) == 2
    assert len(launches) == 2  # The second counts the flags.


def test_more_parameters_than_a_launch_takes(gpu, normal):
    arrays = [normal(3) for _ in range(520)]
    assert fusec.jit(lambda arrays: sum(map(nn.float_status, arrays)))(arrays) == 0


def test_the_gradient_example_in_the_simulator(simulator, normal):
    text = (EXAMPLES / "bn_add_relu_grad.mlir").read_text()
    compiled = fusec.compile(text.replace("64x56x56", "6x5x12").replace("<64x", "<6x"))
    arguments = [*(normal(3, 6, 5, 12) for _ in range(3)), *(normal(6) for _ in range(3))]
    pairs = zip(compiled(*arguments), compiled.reference(*arguments), strict=True)
    assert [mismatch(*pair) for pair in pairs] == [None] * 4


def test_statistics_updated_in_place_are_read_first_by_every_thread(gpu, normal):
    def update(x, running):
        running[...] = running * 0.5 + x.max(1)
        return x * running[:, None]

    x, running = normal(3, 4000), normal(3)
    expected = running.copy()
    assert_same(fusec.jit(update)(x, running), update(x, expected))
    assert_same(running, expected)


def test_math_functions_give_the_bits_that_the_cpu_does(gpu, normal):
    def functions(x):
        return np.exp(x), np.log(x), np.sin(x * 1e9), np.tanh(x), nn.erf(x), np.abs(x) ** x

    for dtype in (np.float32, np.float64):
        x = normal(5001, dtype=dtype) * 3
        assert_same(fusec.jit(functions)(x), fusec.jit(functions, target="cpu")(x))


def test_a_new_batch_size_needs_no_new_kernel(gpu, normal, monkeypatch):
    jitted, loads = fusec.jit(softmax), record(monkeypatch, gpu, "load")
    for rows in (20, 33, 1000):
        assert_close(jitted(x := normal(rows, 768)), softmax(x.astype(np.float64)))
    assert len({source for source, _ in loads}) == 1


def test_one_function_meets_rows_of_every_kind(gpu, normal):
    """A kernel is right only for the lengths and alignments that it assumed."""
    jitted = fusec.jit(centre := lambda x: x - x.max(-1, keepdims=True))
    for length in (512, 516, 510, 384, 385, 2048, 20_000, 20_001):
        assert_same(jitted(x := normal(3, length)), centre(x))
    check_exact(centre, normal(3, 1024)[:, 2:514])
