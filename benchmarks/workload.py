"""What a benchmark is: some inputs, and a way for each contender to compute on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

WORKLOADS = {}


@dataclass
class Workload:
    name: str
    suite: str
    sizes: dict[str, tuple]
    inputs: Callable
    """A function from a source of random arrays and one of the sizes, to the arguments."""
    formula: Callable | None
    """A builder that takes an array module (NumPy, torch or jax.numpy) and returns the function.

    Without one, results are checked against the first peer's.
    """
    spellings: dict[str, Callable] = field(default_factory=dict)
    """Builders of the function as a contender's users would write it, where that differs.

    "fusec" gives IR, "nn" a function to jit, and "onnx" a model.
    """
    updates: tuple[int, ...] = ()
    """The arguments that are updated in place. JAX returns new values for them instead."""
    summary: Callable | None = None
    """What is compared of each result, where contenders draw different random numbers."""
    peers: Sequence[str] = ("eager", "inductor", "jax")
    """The peers that run the workload, besides any with a spelling of their own."""
    through: str = "jit"
    """The front end that fusec uses, unless it is given IR: "jit", "torch" or "onnx"."""
    tolerance: float = 1e-3

    def spelt(self, contender):
        """Decorates a builder, which takes the arguments and imports what it needs."""

        def register(builder):
            self.spellings[contender] = builder
            return builder

        return register


def workload(suite, inputs, updates=(), name=None, summary=None, **sizes):
    def register(formula):
        made = Workload(
            name or formula.__name__, suite, sizes, inputs, formula, {}, updates, summary
        )
        WORKLOADS[made.name] = made
        return made

    return register


class Random:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def normal(self, *shape, dtype=np.float32):
        return self.generator.standard_normal(shape, dtype)

    def uniform(self, low, high, *shape, dtype=np.float32):
        return self.generator.random(shape, dtype) * (high - low) + low

    def integers(self, high, *shape, dtype=np.int64):
        return self.generator.integers(high, size=shape, dtype=dtype)


def normals(count, dtype=np.float32):
    return lambda random, *shape: [random.normal(*shape, dtype=dtype) for _ in range(count)]


def rows_and_vectors(full, vectors):
    return lambda random, *shape: [
        *normals(full)(random, *shape),
        *normals(vectors)(random, shape[-1]),
    ]


def erf(xp):
    if xp is np:
        from scipy.special import erf
    elif xp.__name__ == "torch":
        erf = xp.erf
    else:
        from jax.scipy.special import erf
    return erf
