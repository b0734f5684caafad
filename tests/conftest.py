import gc
import os
import shutil
import signal
import tempfile
from contextlib import ExitStack
from functools import cache, partial

import numpy as np
import pytest
from cuda_on_cpu import CompiledOnCpu, install_device

import fusec
from fusec.dialects import parsing
from fusec.fusion.named import plugins
from fusec.runtime.cuda import devices
from fusec.runtime.cuda.simulator import Simulator
from fusec.stack import with_room
from fusec.targets.cpu import description, processors, workers
from fusec.targets.cuda.schedule import scatters

WIDTHS = {128: processors.SSE, 256: processors.ZEN3, 512: processors.ZEN5}


def pytest_addoption(parser):
    parser.addoption(
        "--vector-bits", type=int, choices=WIDTHS, help="schedule for this vector width"
    )
    parser.addoption("--gpu", action="store_true", help="run the CUDA target's tests on a GPU")
    parser.addoption("--models", action="store_true", help="download real models, and test them")


def pytest_configure(config):
    """Gives the tests an empty kernel cache of their own, and applies the options."""
    folder = os.environ["FUSEC_CACHE_DIR"] = tempfile.mkdtemp(prefix="fusec-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    # A background job starts with Ctrl-C ignored, and the calls that it must end are endless.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    workers.PATIENCE = float("inf")  # The tests keep every core busy as it is.
    config.addinivalue_line("markers", "huge: too slow for an emulated GPU")
    if config.option.vector_bits:
        config.add_cleanup((stack := ExitStack()).close)
        _schedule_for(config.option.vector_bits, stack)
    if config.option.gpu:
        try:
            devices.device(devices.ordinal_of())
        except fusec.FusecError as error:
            raise pytest.UsageError(str(error)) from None


def _schedule_for(target, stack):
    stack.enter_context(description.scheduling_for(WIDTHS.get(target, target)))
    return target


@pytest.fixture
def schedule_for():
    """Sets the description, or the width of vector, that the CPU's schedule is made for."""
    with ExitStack() as stack:
        yield partial(_schedule_for, stack=stack)


@pytest.fixture(params=WIDTHS)
def vector_bits(request, schedule_for):
    """Runs a test at each width."""
    return schedule_for(request.param)


@pytest.fixture
def compile_for(monkeypatch, schedule_for):
    """Schedules and compiles for an x86 processor by name. Its code must not be run."""
    if not description.is_x86():
        pytest.skip("LLVM is set up for this processor's architecture alone")

    def choose(name):
        schedule_for(description.described(name, ""))
        monkeypatch.setattr(description, "processor", lambda: (name, ""))

    return choose


def _is_on_cuda(item):
    target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
    return target == "cuda" or not {"gpu", "simulator"}.isdisjoint(item.fixturenames)


def pytest_collection_modifyitems(config, items):
    if config.option.gpu:
        items[:] = filter(_is_on_cuda, items)
    for item in filter(_is_on_cuda, items):
        if item.get_closest_marker("huge") and not config.option.gpu:
            item.add_marker(pytest.mark.skip("it needs a GPU"))


def pytest_collection_finish():
    """Spares the cycle collector from walking torch and every test, time after time."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Gives each test room on the stack. Without it a fifth of the time goes to the kernel."""
    pyfuncitem.obj = partial(with_room, pyfuncitem.obj)


def _device(request, monkeypatch, make):
    """Makes CUDA the default target, on an emulated device unless --gpu is given."""
    for name in ("jit", "compile"):
        monkeypatch.setattr(fusec, name, partial(getattr(fusec, name), target="cuda"))
    if not request.config.option.gpu:
        install_device(make(), monkeypatch.setattr)
        # Each owner reads all of a scatter's positions, and here they take turns.
        monkeypatch.setattr(scatters, "OWNERS", dict.fromkeys(scatters.OWNERS, 5))
    return devices.device(devices.ordinal_of())


_compiled_on_cpu = cache(CompiledOnCpu)


@pytest.fixture
def gpu(request, monkeypatch):
    """Makes CUDA the default target. Without a GPU, what numba compiles for one runs on the CPU."""
    return _device(request, monkeypatch, _compiled_on_cpu)


@pytest.fixture
def simulator(request, monkeypatch):
    """Makes CUDA the default target. Without a GPU, numba's simulator runs the kernels."""
    return _device(request, monkeypatch, Simulator)


@pytest.fixture(params=["cpu", "cuda"])
def target(request):
    """Runs a test with each default target."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def normal():
    """Draws seeded standard normal arrays."""
    generator = np.random.default_rng(0)
    return lambda *shape, dtype=np.float32: generator.standard_normal(shape).astype(dtype)


@pytest.fixture(autouse=True)
def _forget_extensions():
    yield
    plugins.PASSES.clear()
    parsing.USER_OPS.clear()


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield
