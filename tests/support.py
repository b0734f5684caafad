"""Helpers that the tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import fusec

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def widened(value):
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return value.astype(np.float64) if is_float else value


def assert_close(actual, expected, tolerance=2e-6):
    """Relative to the larger of the element and the typical element."""
    for got, wanted in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert np.shape(got) == np.shape(wanted)
        wanted = np.asarray(wanted, np.float64)
        finite = wanted[np.isfinite(wanted)]
        typical = np.sqrt(np.mean(finite**2)) if finite.size else 0
        np.testing.assert_allclose(
            np.asarray(got, np.float64), wanted, tolerance, tolerance * typical
        )


def assert_same(actual, expected):
    """The same types, and the same values down to the signs of zeros."""
    for got, wanted in zip(as_tuple(actual), as_tuple(expected), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
        is_zero = np.asarray(wanted == 0)
        np.testing.assert_array_equal(np.signbit(got) & is_zero, np.signbit(wanted) & is_zero)


def check_exact(function, *arguments, **options):
    assert_same(fusec.jit(function, **options)(*arguments), function(*arguments))


def check_close(function, *arguments, kernels=None, tolerance=2e-6):
    """Compares with the unjitted function in float64, and with its types in the given ones."""
    jitted = fusec.jit(function)
    actual = jitted(*arguments)
    assert_close(actual, function(*map(widened, arguments)), tolerance)
    assert [x.dtype for x in as_tuple(actual)] == [x.dtype for x in as_tuple(function(*arguments))]
    if kernels is not None:
        assert len(jitted.explain(*arguments).kernels) == kernels


def run_python(source, **environment):
    """Runs a script in a new process, and gives what it printed."""
    command = [sys.executable, "-c", "import numpy as np, fusec\n" + textwrap.dedent(source)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def record(monkeypatch, owner, name):
    """A list that grows by the arguments of each call of the method."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or method(*given))
    return calls
