"""Times ten programs from other fields under `@fusec.jit`, beside NumPy and numba.

    python benchmarks/fields.py [PROGRAM ...] [--presets L S] [--store FOLDER]

It needs Linux and the `bench` extra. The method is that of npbench.py.
"""

import argparse
import inspect
from dataclasses import dataclass

import fields_numba
import fields_programs
import numpy as np
from npbench import add_options, compare, finish_options
from npbench_contenders import Case

PEERS = ["numpy", "numba", "numba-parallel"]
WITH_LARGE_STEPS = {"multigrid", "bicgstab"}
"""The programs with statements for numba's threads to share, but for two on which they fail."""


@dataclass(frozen=True)
class Program(Case):
    name: str

    @property
    def info(self):
        names = [*inspect.signature(self.function("numpy")).parameters]
        return {"input_args": names, "output_args": names, "rtol": 1e-7, "norm_error": 1e-9}

    def has(self, peer):
        return peer != "numba-parallel" or self.name in WITH_LARGE_STEPS

    def function(self, peer):
        if peer == "numpy":
            return getattr(fields_programs, self.name)
        from numba import njit

        # A peer has a process of its own, so the helpers can be replaced where they are.
        for module in fields_programs, fields_numba:
            for name, each in inspect.getmembers(module, inspect.isfunction):
                if not name.endswith("_inputs") and not hasattr(each, "stays_in_python"):
                    setattr(module, name, njit(each, parallel=peer == "numba-parallel"))
        return getattr(fields_numba, self.name, None) or getattr(fields_programs, self.name)

    def inputs(self, preset):
        make = getattr(fields_programs, f"{self.name}_inputs")
        return make(np.random.default_rng(0), *fields_programs.SIZES[self.name][preset])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    # A peer that is far behind is left out later, and threads are far behind only at S.
    add_options(parser, ["L", "S"], PEERS)
    options = finish_options(parser, parser.parse_args(), [*fields_programs.SIZES])
    compare([*map(Program, options.kernels)], options)


if __name__ == "__main__":
    main()
