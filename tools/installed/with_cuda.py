"""The `cuda` extra on its own, as far as it goes without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

from fusec.targets.cuda import compiler, toolkit

toolkit.numba_cuda()
example = Path(__file__).parents[2] / "examples" / "fill_mul_scale.mlir"
ptx = subprocess.check_output(["fusec-opt", example, "-p", "fuse,lower-to-cuda", "-t", "ptx"])
machine_code, _ = compiler.assemble(ptx.decode(), (9, 0))
assert machine_code.startswith(b"\x7fELF")
command = ["fusec", "run", example, "--target", "cuda", "--size", "N=100", "--check"]
sys.exit(subprocess.run(command, env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}).returncode)
