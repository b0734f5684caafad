"""Shows what became of a graph: as text, and as IR."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch.fx import Node
from xdsl.dialects.func import FuncOp

from fusec.api.torch.assemble import frozen_arguments, traced_layouts
from fusec.api.torch.calls import frozen_executable
from fusec.api.torch.freezing import Weights
from fusec.dialects.errors import FusecError
from fusec.dialects.printing import text_with_locations
from fusec.explain.analysis import explain
from fusec.frontends.torch.nodes import module_of, name_of
from fusec.frontends.torch.parts import Part
from fusec.fusion.engine.policy import Policy
from fusec.programs.executable import Executable


def _as_compiled(part: Part, sizes: Mapping[str, int]) -> FuncOp:
    """Returns the part's function, for the strides that torch traced."""
    return Executable(part.function(), Policy.name).source_for(traced_layouts(part, sizes, {}))[0]


def _explained(part: Part, sizes: Mapping[str, int], weights: Weights) -> str:
    executable = frozen_executable(part.function(), part, frozen_arguments(part, weights))
    source = executable.source_for(traced_layouts(part, sizes, weights))
    return str(explain(*source, Policy.name, executable.weights.refusals))


def _modules(part: Part) -> str:
    """Returns the names of the innermost modules that the part's ops came from."""
    return ", ".join(dict.fromkeys(filter(None, map(module_of, part.ops))))


def describe(
    name: str,
    steps: Sequence[Node | Part],
    refused: Mapping[Node, str],
    sizes: Mapping[str, int],
    weights: Weights,
) -> str:
    parts = [step for step in steps if isinstance(step, Part)]
    in_torch = Counter((name_of(x), refused[x]) for x in steps if isinstance(x, Node))
    sections = [f"=== {name}: fused parts: {len(parts)}, ops in torch: {in_torch.total()}"]
    if weights:
        sections[0] += f", frozen weights: {len(weights)}"
    if in_torch:
        lines = (f"  {op} x{count}: {reason}" for (op, reason), count in in_torch.items())
        sections.append("\n".join(["In torch:", *lines]))
    for number, part in enumerate(parts):
        title = f"--- {name}, part {number}" + (f": {_modules(part)}" if _modules(part) else "")
        sections.append(f"{title}\n{_explained(part, sizes, weights)}")
    return "\n\n".join(sections) + "\n"


def write_parts(
    name: str,
    steps: Sequence[Node | Part],
    folder: str | os.PathLike[str],
    sizes: Mapping[str, int],
) -> None:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for number, part in enumerate(step for step in steps if isinstance(step, Part)):
            with Path(folder, f"{name}_{number}.mlir").open("w") as stream:
                stream.write(text_with_locations(_as_compiled(part, sizes)))
    except OSError as error:
        raise FusecError(f"cannot write the graphs: {error.strerror}", str(folder)) from None
