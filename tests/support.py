"""Helpers that the tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np

import fusec
from fusec.api.guard_function import graph_inputs
from fusec.dialects import host
from fusec.dialects.index import evaluate
from fusec.dialects.tensors import spec_of
from fusec.fusion.engine.kernel_plans import KernelPlanner
from fusec.pipelines import LowerToCuda, LowerToLoops, ScheduleForCpu
from fusec.programs.lower import lower

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def widened(value):
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return value.astype(np.float64) if is_float else value


def assert_close(actual, expected, tolerance=2e-6):
    """Checks each error against the larger of the element and the typical element."""
    for got, wanted in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert np.shape(got) == np.shape(wanted)
        wanted = np.asarray(wanted, np.float64)
        finite = wanted[np.isfinite(wanted)]
        typical = np.sqrt(np.mean(finite**2)) if finite.size else 0
        np.testing.assert_allclose(
            np.asarray(got, np.float64), wanted, tolerance, tolerance * typical
        )


def assert_same(actual, expected):
    """Checks that the types are the same, and the values down to the signs of zeros."""
    for got, wanted in zip(as_tuple(actual), as_tuple(expected), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
        is_zero = np.asarray(wanted == 0)
        np.testing.assert_array_equal(np.signbit(got) & is_zero, np.signbit(wanted) & is_zero)


def check_exact(function, *arguments, **options):
    assert_same(fusec.jit(function, **{"strict": True} | options)(*arguments), function(*arguments))


def check_close(function, *arguments, kernels=None, tolerance=2e-6):
    """Compares with the unjitted function in float64, and with its types in the given ones."""
    jitted = fusec.jit(function, strict=True)
    actual = jitted(*arguments)
    assert_close(actual, function(*map(widened, arguments)), tolerance)
    assert [x.dtype for x in as_tuple(actual)] == [x.dtype for x in as_tuple(function(*arguments))]
    if kernels is not None:
        assert len(jitted.explain(*arguments).kernels) == kernels


def run_python(source, **environment):
    """Runs a script in a new process, and returns what it printed."""
    command = [sys.executable, "-c", "import numpy as np, fusec\n" + textwrap.dedent(source)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def record(monkeypatch, owner, name):
    """Returns a list that grows by the arguments of each call of the method."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or method(*given))
    return calls


def forbid_planning_in_lowering(assign):
    """Makes a compile fail if lowering has to plan a region. `assign` sets an attribute."""
    lower_to_loops = LowerToLoops.apply

    def apply(self, context, module):
        refusal = AssertionError("lowering had to plan a region")
        with mock.patch.object(KernelPlanner, "plan", side_effect=refusal):
            lower_to_loops(self, context, module)

    assign(LowerToLoops, "apply", apply)


def tensors(*arrays):
    """Returns copies for torch, with floats in float64."""
    import torch

    return [torch.from_numpy(np.array(widened(array))) for array in arrays]


def gradients(forward, dy, *arrays):
    """Returns the gradients from torch's autograd, in float64."""
    inputs = [each.requires_grad_() for each in tensors(*arrays)]
    forward(*inputs).backward(*tensors(dy))
    return tuple(each.grad.numpy() for each in inputs)


LARGEST_SMALL_TEMPORARY = 8192


def lowered(jitted, *arguments):
    """Returns how many launches and large temporaries a call has on the default target."""
    executable = fusec.compile(jitted.ir(*arguments)).executable
    executable.uses_hints = True
    inputs = [*map(np.asarray, graph_inputs(jitted._trace(arguments, {}), arguments, {}))]
    function, sizes = executable.source_for(inputs)
    lowering = LowerToCuda() if jitted._options.target == "cuda" else ScheduleForCpu()
    lower(function, "profit", lowering)
    allocated = [op.result for op in function.body.ops if isinstance(op, host.Alloc)]
    temporaries = set(allocated).difference(function.body.block.last_op.operands)
    nbytes = [evaluate(spec_of(x).nbytes, sizes) for x in temporaries]
    launches = sum(isinstance(op, host.Launch) for op in function.body.ops)
    return launches, sum(size > 8 * LARGEST_SMALL_TEMPORARY for size in nbytes)


def check_jitted_and_plain(function, arguments, expected, kernels, launches=None):
    """Checks a function, jitted and not, against tensors or arrays in float64."""
    jitted, expected = fusec.jit(function, strict=True), tuple(map(np.asarray, as_tuple(expected)))
    assert_close(jitted(*arguments), expected, 4e-6)
    assert_close(function(*arguments), expected, 4e-6)
    assert kernels in (None, len(jitted.explain(*arguments).kernels))
    assert launches is None or lowered(jitted, *arguments)[0] == launches
