"""fusec's main job, for check_packaging.py to run with no extra installed."""

import shutil
import sys
from pathlib import Path

import numpy as np

import fusec

package = Path(fusec.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()
assert not any(map(shutil.which, ["cc", "gcc", "clang", "g++", "ld"]))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


x = np.random.default_rng(0).standard_normal((300, 1000), np.float32)
np.testing.assert_allclose(fusec.jit(softmax)(x), softmax(x), rtol=1e-5)
assert len(fusec.jit(softmax).explain(x).kernels) == 1
