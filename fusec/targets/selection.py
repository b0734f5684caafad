"""The pass that records which processor a module is compiled for."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusec.dialects.errors import FusecError
from fusec.dialects.target import GENERIC, recorded_target, set_target, target_of
from fusec.targets.cpu.description import default_cpu, select_cpu
from fusec.targets.cpu.processors import CPUS
from fusec.targets.cuda.description import GPUS, select_gpu

PROCESSORS = CPUS | GPUS


@dataclass(frozen=True)
class SetTarget(ModulePass):
    """Records the description of `processor`. Without one, a recorded description stays.

    `target` is `cpu`, `cuda` or `numba`, if the description must suit that. The numba target has
    the generic one by default, so that its loops are the same on every machine.
    """

    name = "set-target"
    processor: str | None = None
    target: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        named = {None: PROCESSORS, "cpu": CPUS, "cuda": GPUS, "numba": CPUS}.get(self.target)
        if named is None:
            raise FusecError(f"unknown target '{self.target}' (there are: cpu, cuda, numba)")
        if self.processor in named:
            set_target(op, named[self.processor])
        elif self.processor is not None:
            cause = f"unknown processor '{self.processor}' (there are: {', '.join(named)})"
            raise FusecError(cause, f"the pass {self.name}")
        elif self.target == "numba":
            set_target(op, GENERIC if target_of(op).is_gpu else target_of(op))
        elif self.target is not None:
            (select_gpu if self.target == "cuda" else select_cpu)(op)
        elif recorded_target(op) is None:
            set_target(op, default_cpu())
