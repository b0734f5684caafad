"""Arrays that are on the device already: no copies, the caller's stream, and no waiting."""

import ctypes
import gc
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from cuda_on_cpu import record_launches
from support import EXAMPLES, assert_same, record, run_python

import fusec
from fusec.api.jit import jit
from fusec.dialects.graph.control import HOST_FUNCTIONS
from fusec.runtime.cpu import tensors
from fusec.runtime.cuda import arrays, driver, host
from fusec.runtime.cuda.device import Allocation
from fusec.runtime.cuda.host import to_device, to_host
from fusec.targets.cuda import toolkit

SCALE = EXAMPLES / "fill_mul_scale.mlir"


def view(array, first, shape, steps, **extra):
    """Of a float32 array, as another library might export it."""
    interface = array.__cuda_array_interface__
    changes = {"shape": shape, "strides": tuple(4 * step for step in steps)}
    changes["data"] = interface["data"][0] + 4 * first, False
    return Exported(dict(interface) | changes | extra, array)


class Exported:
    def __init__(self, interface, owner):
        self.__cuda_array_interface__ = interface
        self.owner = owner


def test_jit_picks_the_target_and_neither_copies_nor_waits(gpu, normal, monkeypatch):
    x, y = normal(50, 40), normal(40)
    function = jit(lambda x, y, scale: {"z": x * scale + y, "total": x.max(), "same": x})
    arguments = to_device(x), to_device(y)
    function(*arguments, 2.0)
    transfers = [record(monkeypatch, gpu, name) for name in ("upload", "download", "synchronize")]
    result = function(*arguments, 0.25)
    assert transfers == [[], [], []]
    assert result["same"] is arguments[0]
    assert_same((to_host(result["z"]), to_host(result["total"])[()]), (x * 0.25 + y, x.max()))
    assert type(function(x, y, 2.0)["z"]) is np.ndarray


def test_a_python_number_is_read_back_from_any_library(gpu):
    x = to_device(np.float32([1, 2.5]))
    assert jit(lambda x: (float(x.sum()), int(x.max()), x[0].item()))(x) == (3.5, 2, 1.0)


def test_results_go_back_in_and_are_never_overwritten(gpu, normal):
    x, scale = normal(1001), fusec.compile(SCALE)
    first = scale(to_device(x))
    assert_same(to_host(scale(first)), x * 3 * 3)
    assert_same(to_host(first), x * 3)


def test_numpy_arrays_beside_device_arrays_are_copied(gpu, normal):
    x, bias, total = normal(9, 20), normal(40)[::2], np.zeros(20, np.float32)

    @jit
    def shifted(x):
        total[...] = x.max(0)
        return (x + bias).T

    assert_same(to_host(shifted(to_device(x))), (x + bias).T)
    assert_same(total, x.max(0))


@pytest.mark.parametrize(
    ("first", "shape", "steps"),
    [
        (1, (40,), (1,)),
        (4, (40,), (1,)),
        (99, (40,), (-2,)),
        (2, (5, 8), (1, 10)),
        (0, (3, 8), (0, 1)),
    ],
)
def test_any_offset_and_strides(simulator, normal, first, shape, steps):
    x, double = normal(100), jit(lambda x: x + x)
    expected = np.lib.stride_tricks.as_strided(x[first:], shape, [4 * step for step in steps])
    whole = to_device(x)
    double(view(whole, 96 if steps[0] < 0 else 0, shape, steps))
    assert_same(to_host(double(view(whole, first, shape, steps))), expected * 2)


def test_an_update_in_place(gpu, normal):
    @jit
    def step(weight, gradient, rate):
        weight -= rate * gradient

    weight, gradient = normal(2, 300)
    on_device = to_device(weight)
    for rate in (0.5, 0.25):
        step(on_device, to_device(gradient), rate)
        weight -= rate * gradient
    assert_same(to_host(on_device), weight)


ADD_INTO = """func.func @main(%a: tensor<50xf32>, %b: tensor<50xf32>) {
  %sum = graph.add %a, %b
  graph.assign %a, %sum
  func.return
}"""


@pytest.mark.parametrize(("second", "step"), [(50, 1), (1, 1), (1, 2), (0, 1)])
def test_overlap_is_checked_on_every_call(gpu, normal, second, step):
    add_into, x = fusec.compile(ADD_INTO), normal(101)
    apart = [view(to_device(x), first, (50,), (step,)) for first in (0, second)]
    add_into(*apart)
    whole = to_device(x)
    add_into(*(view(whole, first, (50,), (step,)) for first in (0, second)))
    x[::step][:50] += x[second::step][:50]
    assert_same(to_host(whole), x)


def test_work_goes_on_the_first_array_s_stream_and_is_ordered_with_the_others(gpu, monkeypatch):
    launches, orders = record_launches(monkeypatch, gpu), record(monkeypatch, gpu, "order")
    x = to_device(np.ones(8, np.float32))
    legacy, per_thread = (view(x, 0, (8,), (1,), stream=stream) for stream in (1, 2))
    result = jit(np.add)(per_thread, legacy)
    assert launches == [2]
    assert orders == [(0, 2), (2, 0)]
    assert result.__cuda_array_interface__["stream"] == 2
    assert_same(to_host(result), np.full(8, 2, np.float32))


def test_memory_goes_back_to_the_pool(gpu, normal, monkeypatch):
    total, x = jit(lambda x: x.sum(0)), to_device(normal(3000, 20))
    total(x)
    gc.collect()
    taken, freed = (record(monkeypatch, gpu, name) for name in ("allocate", "free"))
    result = total(x)
    assert (len(taken), len(freed)) == (2, 1)
    del result
    gc.collect()
    assert len(freed) == 2


def test_a_constant_is_uploaded_once(gpu, normal, monkeypatch):
    shift = jit(lambda x: x + np.float32([1, 2, 4]))
    arguments = [to_device(normal(rows, 3)) for rows in (20, 30, 40)]
    uploads = record(monkeypatch, gpu, "upload")
    for x in arguments:
        assert_same(to_host(shift(x)), to_host(x) + np.float32([1, 2, 4]))
    assert len(uploads) == 1


def test_errors(gpu):
    x = to_device(np.ones(8, np.float32))
    with pytest.raises(fusec.FusecError, match=r"argument 1 \(x\) is on a GPU"):
        fusec.compile(SCALE, target="cpu")(x)
    with pytest.raises(fusec.FusecError, match="jitted with target='cpu'"):
        jit(np.negative, target="cpu")(x)
    with pytest.raises(fusec.FusecError, match=r"must be f32\[N\], got float64\[8\]"):
        fusec.compile(SCALE)(to_device(np.ones(8)))
    with pytest.raises(fusec.FusecError, match="overlaps another"):
        jit(lambda a, b: np.add(a, b, out=a))(view(x, 0, (5,), (1,)), view(x, 2, (5,), (1,)))
    read_only = view(x, 0, (50,), (0,), data=(x.__cuda_array_interface__["data"][0], True))
    with pytest.raises(fusec.FusecError, match="is read-only"):
        fusec.compile(ADD_INTO)(read_only, np.ones(50, np.float32))


def increment(x):
    x += 1


@pytest.mark.parametrize(
    "take",
    [
        lambda x: x.T,
        lambda x: x[1, ::-2],
        lambda x: x[2:].reshape(-1)[3:],
        lambda x: x[:0],
        lambda x: np.broadcast_to(x[1], (2, 6)),
        lambda x: np.diagonal(x, 1),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 2, 1),
        lambda x: x[1:, x[0].argmax()],
    ],
)
def test_a_view_that_is_returned_shares_memory_as_numpy_s_does(gpu, normal, take):
    jitted, read = jit(take), jit(lambda x: x.copy())
    for x in normal(4, 6), normal(6, 4).T:
        whole = to_device(x)
        ours, theirs = jitted(whole), take(x)
        jit(increment)(whole)
        increment(x)
        assert_same(to_host(read(ours)), theirs)


@pytest.fixture
def numba_arrays(gpu, request, monkeypatch):
    """Makes results numba's own arrays, which need no more than a context's name."""
    cuda = toolkit.numba_cuda()
    if not request.config.option.gpu:
        monkeypatch.setattr(toolkit.load("numba.cuda.api"), "current_context", lambda: gpu)
        monkeypatch.setattr(gpu, "array", partial(driver.Gpu.array, gpu))
        unchecked = cuda.from_cuda_array_interface.__wrapped__
        monkeypatch.setattr(cuda, "from_cuda_array_interface", unchecked)
    return cuda


def test_a_broadcast_numba_array_is_read_with_its_own_strides(numba_arrays, normal):
    row = to_device(x := normal(6))
    interface = view(row, 0, (4, 6), (0, 1), stream=None).__cuda_array_interface__
    repeated = numba_arrays.from_cuda_array_interface(interface, row)
    assert_same(to_host(jit(np.negative)(repeated)), -np.broadcast_to(x, (4, 6)))


def test_a_result_exports_a_true_interface(numba_arrays, normal):
    repeated, dense = jit(lambda x: (np.broadcast_to(x, (4, 6)), -x))(to_device(normal(6)))
    assert numba_arrays.devicearray.is_cuda_ndarray(repeated)
    for array, strides, is_read_only in (repeated, (0, 4), True), (dense, (4,), False):
        interface = array.__cuda_array_interface__
        assert (interface["strides"], interface["stream"]) == (strides, 1)
        assert interface["data"][1] is is_read_only


def test_views_of_a_result_share_its_memory(gpu, normal):
    whole, row = jit(lambda x: (y := x * 2, y[1]))(to_device(x := normal(3, 5)))
    jit(increment)(row)
    assert_same(to_host(whole), x * 2 + np.float32([[0], [1], [0]]))


def host_memory(address, offset, nbytes):
    return np.frombuffer((ctypes.c_uint8 * nbytes).from_address(address + offset), np.uint8)


@pytest.fixture(params=["plain", "subclass"])
def torch_tensor(gpu, request, monkeypatch):
    """Without a GPU, tensors on the CPU say that they are on one, whose stream is 7."""
    torch = pytest.importorskip("torch")
    kind = torch.Tensor if request.param == "plain" else type("Subclass", (torch.Tensor,), {})
    if request.config.option.gpu:
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            yield (lambda x: torch.from_numpy(x).cuda().as_subclass(kind)), stream.cuda_stream
        return
    from fusec._private import torch as private

    functions = (lambda: 0), (lambda _: 7), torch._C._dynamo.guards._empty_strided_cpu
    monkeypatch.setattr(private, "cuda_functions", lambda: functions)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 0)
    monkeypatch.setattr(gpu.library, "memory", host_memory)
    monkeypatch.setattr(arrays._Torch, "device_type", tensors.CPU)
    yield (lambda x: torch.from_numpy(x).clone().as_subclass(kind)), 7
    arrays.libraries.clear()
    arrays._library.cache_clear()


def test_torch_tensors(gpu, torch_tensor, normal, monkeypatch):
    import torch

    @jit
    def step(x, state):
        state += 1
        return x - x.max(-1, keepdims=True), x > 0

    (make, stream), x = torch_tensor, normal(40, 12)
    launches, state = record_launches(monkeypatch, gpu), make(np.zeros(3, np.int32))
    for dtype in (torch.float32, torch.bfloat16):
        given, version = make(x).to(dtype).T, state._version
        centred, positive = step(given, state)
        assert torch.equal(centred, given - given.amax(-1, keepdim=True))
        assert torch.equal(positive, given > 0)
        assert state._version > version
    assert state.tolist() == [2, 2, 2]
    assert set(launches) == {stream}
    with pytest.raises(fusec.FusecError, match="requires a gradient"):
        step(make(x).requires_grad_(), state)


def test_a_known_call_reads_tensors_and_numbers_natively(torch_tensor, normal, monkeypatch):
    import torch

    @jit
    def step(weights, gradients, rate, count, shift):
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= rate * gradient
        return weights[0] * count + shift

    make, values = torch_tensor[0], [[normal(n, 3) for n in (5, 6, 7)] for _ in range(2)]
    weights, gradients = ([make(x) for x in each] for each in values)
    numbers = -0.5, -3, 1.5
    step(weights, gradients, 0.0, *numbers[1:])
    described, version = record(monkeypatch, host, "described"), weights[2]._version
    with torch.no_grad():
        weights[1].requires_grad_()
        result = step(weights, gradients, *numbers)
    assert described == [] and type(result) is type(weights[0])
    assert weights[2]._version > version
    assert result.tolist() == step.traced_function(*values, *numbers).tolist()
    assert [x.tolist() for x in weights] == [x.tolist() for x in values[0]]


@pytest.mark.parametrize(
    ("number", "name"), [(np.float16(-1.5), "f16"), (np.int8(-3), "i8"), (np.uint16(9), "ui16")]
)
def test_a_narrow_number_is_read_natively(gpu, number, name, monkeypatch):
    # Its object has padding, which the native entry passes on with the value.
    add = fusec.compile(f"""!vector = tensor<4x{name}>
    func.func @main(%x: !vector, %n: tensor<{name}>) -> !vector {{
      %y = graph.add %x, %n
      func.return %y : !vector
    }}""")
    x = to_device(np.ones(4, number.dtype))
    add(x, number)
    described = record(monkeypatch, host, "described")
    assert to_host(add(x, number)).tolist() == [1 + number] * 4 and len(described) == 1


def test_python_reads_tensors_if_torch_has_no_exchange_interface(torch_tensor, monkeypatch):
    assert tensors._reader_of(object) == 0
    monkeypatch.setattr(tensors, "TORCH", np.zeros_like(tensors.TORCH))
    monkeypatch.setattr(tensors, "enable", lambda: False)
    double, x = jit(lambda x: x + x), torch_tensor[0](np.arange(5))
    double(x)
    described = record(monkeypatch, host, "described")
    assert double(x).tolist() == [0, 2, 4, 6, 8] and len(described) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.requires_grad_(), "requires a gradient"),
        (lambda x: x._neg_view(), "lazily negated"),
        (lambda x: x.as_subclass(sys.modules["torch"].Tensor).to_sparse(), "sparse"),
        (lambda x: x.untyped_storage().resize_(0) is None or x, "no memory"),
        (lambda x: x.view(sys.modules["torch"].uint4), "uint4 are not supported"),
    ],
)
def test_a_known_call_still_refuses_a_tensor(torch_tensor, change, message):
    make, double = torch_tensor[0], jit(lambda x: x + x)
    x = make(np.ones(16, np.uint8 if "uint" in message else np.float32))
    double(x)
    with pytest.raises(fusec.FusecError, match=message):
        double(change(x))


def test_complex_tensors(torch_tensor):
    make, z = torch_tensor[0], np.arange(21) * np.complex128(1 + 2j)
    turn = jit(lambda z, c: z * z * c)
    for c in (1j, np.complex128(2 - 1j)):
        np.testing.assert_array_equal(turn(make(z), c).cpu().numpy(), z * z * c, strict=True)
    with pytest.raises(fusec.FusecError, match="conjugated"):
        turn(make(z).conj(), 1j)


def test_a_known_call_still_sees_types_strides_alignment_and_overlap(torch_tensor):
    make, x = torch_tensor[0], np.arange(101, dtype=np.float32)
    double, add_into = jit(lambda x: x + x), jit(lambda a, b: np.add(a, b, out=a))
    for dtype in np.float32, np.int32, np.uint8, np.bool_:
        for part in np.s_[:48], np.s_[1:49], np.s_[:96:2]:
            given = x.astype(dtype)
            assert double(make(given)[part]).tolist() == (given + given)[part].tolist()
    whole = make(x)
    add_into(whole[:48], whole[48:96])
    for _ in range(2):  # Spans that have failed the test must not be remembered as passing it.
        with pytest.raises(fusec.FusecError, match="overlaps another"):
            add_into(whole[:48], whole[4:52])


def test_views_of_torch_tensors(gpu, torch_tensor, normal):
    given = torch_tensor[0](x := normal(5, 6))[1:]
    part, backwards = jit(lambda x: (x.T[2:, 1], x[::-1]))(given)
    part += 1
    assert backwards.tolist() == x[:0:-1].tolist()
    x[2, 2:] += 1
    assert given.tolist() == x[1:].tolist()


@pytest.fixture
def capture(gpu, torch_tensor, request, monkeypatch):
    """Captures some work, and returns a function that replays it and gives its result.

    Without a GPU, the device only says that it is capturing, and a replay is another call.
    """
    import torch

    def on_gpu(work):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = work()
        return lambda: graph.replay() or result

    def emulated(work):
        with monkeypatch.context() as patch:
            patch.setattr(gpu, "is_capturing", lambda stream: True)
            patch.setattr(gpu, "queue_assertion", lambda *_: None)
            work()
        return work

    return on_gpu if request.config.option.gpu else emulated


@pytest.mark.parametrize("is_warm", [True, False])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        pytest.param(lambda *xs: [x * 2 for x in xs], [(300,), (500,), (700,)], id="table"),
        pytest.param(lambda x: [x.sum(0)], [(3000, 20)], id="temporary"),
        pytest.param(lambda x, w: [x @ w + 1], [(64, 48), (48, 32)], id="cublas"),
        pytest.param(lambda x, at: [x[at.astype(int)]], [(8, 16), (40,)], id="indexing"),
        pytest.param(lambda x: [x + np.float32([1, 2, 4])], [(50, 3)], id="constant"),
    ],
)
def test_a_cuda_graph_replays_a_call(torch_tensor, capture, function, shapes, is_warm):
    make, jitted, random = torch_tensor[0], jit(function), np.random.default_rng(0)

    def draw():
        return [random.integers(0, 8, shape).astype(np.float32) for shape in shapes]

    given = [*map(make, draw())]
    if is_warm:
        jitted(*given)
    replay = capture(lambda: jitted(*given))
    for values in draw(), draw():
        jitted(*map(make, draw()))  # This has other addresses, and so another table.
        for tensor, value in zip(given, values, strict=True):
            tensor.copy_(make(value))
        assert [x.tolist() for x in replay()] == [x.tolist() for x in function(*values)]


def test_a_cuda_graph_outlives_functions_that_are_dropped_during_it(torch_tensor, capture):
    x = torch_tensor[0](np.zeros((50, 3), np.float32))
    functions = [jit(lambda x: x + np.float32([1, 2, 4]))]
    numba_arrays = [functions[0](to_device(np.ones((50, 3), np.float32)))]

    def work():
        result = jit(lambda x: x + np.float32([8, 16, 32]))(x)
        functions.clear()
        numba_arrays.clear()
        gc.collect()
        return result

    replay = capture(work)
    jit(lambda x: x + np.float32([3, 5, 7]))(x)
    gc.collect()
    assert replay().tolist() == [[8, 16, 32]] * 50


COUNTED = """func.func @main(%n: tensor<i64>) -> tensor<?xf32, #graph.dims<_n>> {
  %count = graph.item %n : i64
  graph.bind %count {size = _n}
  %y = graph.iota : tensor<?xf32, #graph.dims<_n>>
  func.return %y : tensor<?xf32, #graph.dims<_n>>
}"""
CALLING = """func.func @main(%n: tensor<i64>) -> tensor<i64> {
  %y = graph.call_host %n {callee = "test.same"} : tensor<i64>
  func.return %y : tensor<i64>
}"""


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: partial(jit(np.add), np.arange(3)), "copies NumPy arrays"),
        (lambda: jit(lambda n: float(n + 1)), "Python needs the value"),
        (lambda: fusec.compile(COUNTED), "depends on data"),
        (lambda: fusec.compile(CALLING), "calls Python"),
    ],
)
def test_a_call_that_waits_is_refused_and_the_capture_goes_on(
    torch_tensor, capture, build, cause, monkeypatch
):
    monkeypatch.setitem(HOST_FUNCTIONS, "test.same", lambda x: x)
    n, function, errors = torch_tensor[0](np.array(3)), build(), []
    function(n)

    def work():
        try:
            function(n)
        except fusec.FusecError as error:
            errors.append(str(error))
        return jit(np.negative)(n)

    assert capture(work)().tolist() == -3
    assert len(errors) == 1 and "CUDA graph cannot capture" in errors[0] and cause in errors[0]


def test_a_bad_index_in_a_replay_fails_an_assertion(gpu, request):
    if not request.config.option.gpu:
        pytest.skip("it needs a GPU")
    script = """
        import os, torch
        table, rows = torch.ones(8, 4, device="cuda"), torch.zeros(5, dtype=int, device="cuda")
        look_up = fusec.jit(lambda table, rows: table[rows])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            look_up(table, rows)
        rows += 8
        try:
            graph.replay()
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    """
    assert "device-side assert" in run_python(script)


@pytest.fixture
def cupy(gpu, request, monkeypatch):
    """Without a GPU, a module with just what fusec uses of CuPy."""
    if request.config.option.gpu:
        return pytest.importorskip("cupy")

    class Array:
        def __init__(self, shape, dtype, data, strides):
            self.shape, self.dtype, self.data, self.strides = shape, dtype, data, strides
            self.device, self.__cuda_array_interface__ = SimpleNamespace(id=0), {}

        def get(self):
            return to_host(self)

    class Pointer(SimpleNamespace):
        def __add__(self, offset):
            return Pointer(kept=self.kept, ptr=self.ptr + offset)

    def alloc(nbytes):
        return Pointer(kept=(memory := Allocation(gpu, nbytes, 0)), ptr=memory.address)

    def asarray(x):
        array = Array(x.shape, x.dtype, alloc(x.nbytes), x.strides)
        gpu.upload(array.data.ptr, x.ctypes.data, x.nbytes, 0)
        return array

    cuda = SimpleNamespace(alloc=alloc, get_current_stream=lambda *_: SimpleNamespace(ptr=9))
    module = SimpleNamespace(ndarray=Array, asarray=asarray, cuda=cuda)
    monkeypatch.setitem(sys.modules, "cupy", module)
    request.addfinalizer(arrays._library.cache_clear)
    return module


def test_cupy_arrays(gpu, cupy, normal, monkeypatch):
    x, launches = normal(3000, 20), record_launches(monkeypatch, gpu)
    result = jit(lambda x: x.max(0))(cupy.asarray(x))
    assert type(result) is cupy.ndarray
    assert_same(result.get(), x.max(0))
    assert set(launches) == {cupy.cuda.get_current_stream().ptr}
    row = jit(lambda x: x[7])(given := cupy.asarray(x))
    assert type(row) is cupy.ndarray and row.data.ptr == given.data.ptr + x[:7].nbytes
