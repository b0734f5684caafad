"""Arrays that are on the device already: no copies, the caller's stream, and no waiting."""

import gc
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from cuda_on_cpu import record_launches
from support import EXAMPLES, assert_same, record

import fusec
from fusec.api.jit import jit
from fusec.runtime.cuda import arrays, driver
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


@pytest.fixture
def torch_tensor(gpu, request, monkeypatch):
    """Without a GPU, a tensor on the CPU says that it is on one, whose stream is 7."""
    torch = pytest.importorskip("torch")
    if request.config.option.gpu:
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            yield (lambda x: torch.from_numpy(x).cuda()), stream.cuda_stream
        return
    pretending = type("Pretending", (torch.Tensor,), {"is_cuda": True, "get_device": lambda _: 0})
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 7, raising=False)
    yield (lambda x: torch.from_numpy(x).clone().as_subclass(pretending)), 7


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


def test_views_of_torch_tensors(gpu, torch_tensor, normal):
    given = torch_tensor[0](x := normal(5, 6))[1:]
    part, backwards = jit(lambda x: (x.T[2:, 1], x[::-1]))(given)
    part += 1
    assert backwards.tolist() == x[:0:-1].tolist()
    x[2, 2:] += 1
    assert given.tolist() == x[1:].tolist()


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
