import os
import shutil
import tempfile

import numpy as np
import pytest


def pytest_configure(config):
    """Tests start from an empty kernel cache, and leave the user's alone."""
    folder = os.environ["FUSEC_CACHE_DIR"] = tempfile.mkdtemp(prefix="fusec-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture
def normal():
    """Draws seeded standard normal arrays."""
    generator = np.random.default_rng(0)
    return lambda *shape, dtype=np.float32: generator.standard_normal(shape).astype(dtype)


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield
