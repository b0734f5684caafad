"""Loads NPBench's kernels from a checkout, and runs each version of one in a process of its own."""

import importlib
import json
import pickle
import runpy
import signal
import statistics
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fusec.stopwatch import wall_seconds

PEERS = {
    "numpy": "numpy",
    "numba": "numba_n",
    "numba-parallel": "numba_np",
    "numba-prange": "numba_npr",
    "jax": "jax",
    "jax-lib": "jax_lib",
}
"""For each peer, how the names of its files end."""
TOLERANCES = {"rtol": 1e-5, "atol": 1e-8, "norm_error": 1e-5}
"""NPBench's defaults, which a kernel's description may replace."""


class Case:
    """A program with a `name`, an `info` as NPBench's, `inputs`, and a peer's `function`."""

    def agrees(self, value, expected):
        """Returns whether the value passes NPBench's test, and has the right shape."""
        if np.shape(value) != np.shape(expected):
            return False
        rtol, atol, norm_error = (self.info.get(*each) for each in TOLERANCES.items())
        if np.array_equal(expected, value) or np.allclose(expected, value, rtol, atol, True):
            return True
        return np.linalg.norm(expected - value) < norm_error * np.linalg.norm(expected)


@dataclass(frozen=True)
class Kernel(Case):
    checkout: Path
    name: str

    @property
    def info(self):
        return json.loads((self.checkout / f"bench_info/{self.name}.json").read_text())["benchmark"]

    def file(self, ending=""):
        stem = "_".join(filter(None, [self.info["module_name"], ending]))
        return self.checkout / "npbench/benchmarks" / self.info["relative_path"] / f"{stem}.py"

    def has(self, peer):
        return self.file(PEERS[peer]).exists()

    def function(self, peer):
        path = self.file(PEERS[peer])
        sys.path.insert(0, str(path.parent))
        sys.dont_write_bytecode, before = True, sys.dont_write_bytecode
        module = importlib.import_module(path.stem)
        sys.dont_write_bytecode = before
        return getattr(module, self.info["func_name"])

    def inputs(self, preset):
        values = self.info["parameters"][preset]
        if init := self.info.get("init"):
            initialise = runpy.run_path(str(self.file()))[init["func_name"]]
            made = initialise(*(values[name] for name in init["input_args"]))
            names = init["output_args"]
            values |= zip(names, made if len(names) > 1 else [made], strict=True)
        return [values[name] for name in self.info["input_args"]]


def _save(folder, name, values):
    """Saves a dict. Each array has its own file, so that it can be mapped."""
    arrays = {key: x for key, x in values.items() if isinstance(x, np.ndarray)}
    files = {key: Path(f"{name}-{key}.npy") for key in arrays}
    for key, file in files.items():
        np.save(folder / file, arrays[key])
    (folder / f"{name}.pickle").write_bytes(pickle.dumps(values | files))


def _load(folder, name):
    values = pickle.loads((folder / f"{name}.pickle").read_bytes())
    return {
        key: np.asarray(np.load(folder / x, "r")) if isinstance(x, Path) else x
        for key, x in values.items()
    }


def _listed(result):
    return [] if result is None else [*result] if isinstance(result, tuple | list) else [result]


class Contender:
    """NumPy or numba, whose kernels write to their arguments."""

    def __init__(self, name, kernel, limit):
        self.name, self.kernel, self.limit = name, kernel, limit
        self.function = None
        warnings.filterwarnings("ignore", module="numba|.*_numba_")

    def load(self):
        return self.kernel.function(self.name)

    def copy(self, value):
        return np.copy(value) if isinstance(value, np.ndarray) else value

    def call(self):
        return self.function(*self.arguments)

    def start_limit(self):
        """Has the process killed after its limit of CPU time, or if it hangs."""
        signal.setitimer(signal.ITIMER_PROF, self.limit)
        signal.setitimer(signal.ITIMER_REAL, 20 * self.limit)

    def changed_arguments(self):
        return {
            position: x
            for position, x in enumerate(self.arguments)
            if isinstance(x, np.ndarray) and x.size and not _same(x, self.inputs[position])
        }

    def make_case(self, preset, folder):
        """Saves the inputs, and what this contender returns and writes for them."""
        self.function = self.function or self.load()
        self.inputs = dict(enumerate(self.kernel.inputs(preset)))
        _save(folder, "inputs", self.inputs)
        self.arguments = [*map(self.copy, self.inputs.values())]
        _save(folder, "returned", dict(enumerate(_listed(self.call()))))
        _save(folder, "written", self.changed_arguments())
        self.release()

    def first_call(self, folder):
        """Makes a call and checks it. Returns its wall time and its CPU time."""
        self.start_limit()
        self.function = self.function or self.load()
        self.inputs = _load(folder, "inputs")
        self.arguments = [*map(self.copy, self.inputs.values())]
        started, spent = time.perf_counter(), time.process_time()
        result = self.call()
        times = time.perf_counter() - started, time.process_time() - spent
        self.written = _load(folder, "written")
        self.check(_listed(result), [*_load(folder, "returned").values()])
        return times

    def check(self, results, expected):
        # A peer need not return an argument that it has written.
        for position, pair in enumerate(zip(results, expected, strict=not self.written)):
            if not self.kernel.agrees(*pair):
                raise ValueError(f"result {position} is wrong")
        for position in self.written | self.changed_arguments():
            name, wanted = self.kernel.info["input_args"][position], self.inputs | self.written
            is_right = self.kernel.agrees(self.arguments[position], wanted[position])
            if not is_right and not self.is_chaotic(position):
                raise ValueError(f"argument {name} is wrong")

    def is_chaotic(self, position):
        """Returns whether NumPy fails too, on inputs that are one rounding away.

        That excuses only an argument which NPBench does not check, such as a body's position.
        """
        info = self.kernel.info
        if position not in self.written or info["input_args"][position] in info["output_args"]:
            return False
        nudged = [*map(_nudged, self.inputs.values())]
        self.kernel.function("numpy")(*nudged)
        return not self.kernel.agrees(nudged[position], self.written[position])

    def refresh(self):
        """Makes a fresh copy of each argument that a call changes."""
        for position in self.written:
            self.arguments[position] = self.copy(self.inputs[position])

    def time(self, budget):
        """Returns the median time of the calls that fit the budget. Short ones run 5 times."""
        self.start_limit()
        samples, started = [], time.perf_counter()
        while time.perf_counter() - started < budget * (3 if len(samples) < 5 else 1):
            self.refresh()
            samples.append(wall_seconds(self.call))
        return statistics.median_low(samples)

    def release(self):
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        self.inputs = self.arguments = self.written = None


def _nudged(x):
    if not isinstance(x, np.ndarray):
        return x
    return np.nextafter(x, np.inf) if x.dtype.kind == "f" else x.copy()


def _same(x, y):
    return np.array_equal(x, y) or np.array_equal(x, y, equal_nan=True)


class JaxContender(Contender):
    """JAX, whose kernels return what NumPy's write, among other things and in any order."""

    def load(self):
        self.jax = importlib.import_module("jax")
        self.jax.config.update("jax_enable_x64", True)
        return super().load()

    def copy(self, value):
        is_array = isinstance(value, np.ndarray)
        return self.jax.numpy.array(value).block_until_ready() if is_array else value

    def call(self):
        return self.jax.block_until_ready(super().call())

    def check(self, results, expected):
        for position, wanted in enumerate(expected or self.written.values()):
            if not any(self.kernel.agrees(np.asarray(x), wanted) for x in results):
                raise ValueError(f"result {position} is wrong")


class FusecContender(Contender):
    def load(self):
        from fusec import jit

        self.plain = self.kernel.function("numpy")
        return jit(self.plain)

    def check(self, results, expected):
        ours, theirs = ([(type(x), np.result_type(x)) for x in xs] for xs in (results, expected))
        if ours != theirs:
            raise TypeError(f"its results are {ours}, and NumPy's are {theirs}")
        super().check(results, expected)

    def breaks(self):
        """Returns why a call leaves compiled code, and whether it runs the plain function."""
        self.start_limit()
        plain_runs = []

        def watch(frame, event, argument):
            if event == "call" and frame.f_code is self.plain.__code__:
                pairs = zip(frame.f_code.co_varnames, self.arguments, strict=False)
                plain_runs.append(all(frame.f_locals[name] is x for name, x in pairs))

        self.refresh()
        sys.setprofile(watch)
        try:
            self.call()
        finally:
            sys.setprofile(None)
        self.refresh()
        return [*map(str, self.function.explain(*self.arguments).breaks)], any(plain_runs)

    def profile(self):
        from fusec import profile

        self.refresh()
        with profile() as profiled:
            self.call()
        return str(profiled)

    def explain(self):
        self.refresh()
        return str(self.function.explain(*self.arguments))

    def ir(self):
        self.refresh()
        return self.function.ir(*self.arguments)
