"""Groups stages into nests, and nests into kernels, before any op is moved.

Links are tried in order of the memory traffic that they would save. One that is refused is tried
again once either side has grown: in a layer norm the two sums share x, but cannot be joined until
the mean that lies between them has joined the first.

    x --> sum --> mean --> sum of squares --> rstd --> y
     \\____________________^__________________________^
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from xdsl.ir import SSAValue

from fusec.costs import NEGLIGIBLE
from fusec.dialects.function import estimate
from fusec.dialects.graph.accumulations import MultiTensorReduction
from fusec.dialects.graph.movement import beneath_views
from fusec.dialects.graph.storage import Assign, Copy
from fusec.dialects.tensors import spec_of
from fusec.fusion.engine import nests
from fusec.fusion.engine.dag import Dag, Group
from fusec.fusion.engine.nests import Nest
from fusec.fusion.engine.policy import Policy
from fusec.fusion.engine.roots import FUSABLE
from fusec.fusion.engine.stages import Access, Dependency, Link, Stage

SIBLINGS_TRIED = 3
SMALL_ELEMENTS = 4096


def _saved_bytes(link: Link) -> int:
    spec = spec_of(link.later.tensor)
    elements = min(estimate(size) for size in (spec.size, link.before.size, link.after.size))
    return elements * spec.dtype.numpy.itemsize


def _sibling_links(stages: Sequence[Stage]) -> list[Link]:
    """Returns links between stages that stream through one tensor, for sibling fusion."""
    recent: dict[tuple[SSAValue, bool], list[tuple[Stage, Access]]] = defaultdict(list)
    links: list[Link] = []
    packed = {beneath_views(stage.op.operands[1]) for stage in stages if stage.columns}
    for stage in stages:
        # A contraction reads a whole packed operand for every few rows, so it shares none with it.
        if stage.columns or not packed.isdisjoint(stage.op.results):
            continue
        for access in (*stage.reads, *filter(None, [stage.write])):
            if not access.coordinates:
                continue
            if estimate(spec_of(access.tensor).size) * NEGLIGIBLE <= estimate(stage.size):
                continue
            others = recent[access.tensor, access is stage.write]
            if not others or others[-1][0] is not stage:
                links += [Link(s, stage, a, access) for s, a in others[-SIBLINGS_TRIED:]]
                others.append((stage, access))
    return links


class Partition:
    def __init__(self, stages: Sequence[Stage], policy: Policy) -> None:
        self.policy = policy
        self.dag = Dag([stage] for stage in stages)
        self.nest_of = {stage: Nest.of(stage) for stage in stages}
        self.reasons: dict[Link, str] = {}
        """The reason for which each link that is still between two nests was refused."""

        self.readers = Counter(
            tensor
            for stage in stages
            if stage.extents
            for tensor in {r.tensor for r in stage.reads}
        )
        """The number of stages with loops that read each tensor."""

        links: list[Link] = [dependency for stage in stages for dependency in stage.dependencies]
        links = sorted(links + _sibling_links(stages), key=lambda link: -_saved_bytes(link))
        tried: dict[tuple[Nest, Nest, bool], str] = {}
        while links:
            for link in links:
                first, second = self.nest_of[link.before], self.nest_of[link.after]
                attempt = first, second, isinstance(link, Dependency)
                if first is not second and (reason := tried.get(attempt) or self._join(link)):
                    tried[attempt] = self.reasons[link] = reason
            links = [
                link
                for link in self.reasons
                if (pair := (self.nest_of[link.before], self.nest_of[link.after]))[0] is not pair[1]
                and (*pair, isinstance(link, Dependency)) not in tried
            ]

    def _join(self, link: Link) -> str | None:
        """Joins the nests at the link's ends, or returns the reason why not."""
        first, second = self.nest_of[link.before], self.nest_of[link.after]
        dependencies = nests.dependencies_between(first, second)
        if reason := nests.why_illegal(first, second, dependencies):
            return reason
        outer = nests.shared_axes(first, second, dependencies or [link])
        if not outer and not dependencies:
            return "they read it in different orders"
        groups = self.dag.group_of[link.before], self.dag.group_of[link.after]
        if reason := (
            self.policy.why_crowded(link, self.readers[link.earlier.tensor], outer)
            or self.policy.why_unprofitable(first, second, outer)
            or self.dag.merge(*groups)
        ):
            return reason
        nest = nests.joined(first, second, outer)
        self.nest_of.update(dict.fromkeys(nest.stages, nest))
        return None

    def nests_of(self, stages: Iterable[Stage]) -> list[Nest]:
        """Returns the nests that hold these stages, in an order in which they can run."""
        groups = sorted({self.dag.group_of[stage] for stage in stages}, key=lambda x: x.position)
        return [self.nest_of[group.stages[0]] for group in groups]

    def kernels(self, outputs: Collection[SSAValue]) -> list[list[Stage]]:
        """Returns the stages of each kernel in order. Independent and minor nests share one."""
        dag = Dag(group.stages for group in self.dag.groups())
        if self.policy.shares_launch():
            _attach_packing(dag)
            dag = _fuse_horizontally(dag, outputs)
            _attach_minor_groups(dag)
            dag = _fuse_horizontally(dag, outputs)
        return [group.stages for group in dag.groups()]


def _is_fusable(group: Group) -> bool:
    return isinstance(group.stages[0].op, FUSABLE)


def _largest(group: Group) -> int:
    sizes = (
        stage.size if not stage.is_opaque else spec_of(operand).size
        for stage in group.stages
        for operand in stage.op.operands or [stage.op.results[0]]
    )
    return max(map(estimate, sizes))


def _fuse_horizontally(dag: Dag, outputs: Collection[SSAValue]) -> Dag:
    """Merges independent groups, except where that would keep large temporaries alive at once."""
    leaves_temporary = {
        dag.group_of[dependency.before]
        for stage, group in dag.group_of.items()
        for dependency in stage.dependencies
        if dag.group_of[dependency.before] is not group
        and not isinstance(stage.op, Assign)
        and not isinstance(dependency.before.op, MultiTensorReduction)
        and (tensor := dependency.earlier.tensor) not in outputs
        and estimate(spec_of(tensor).size) > SMALL_ELEMENTS
    }
    merged: dict[int | Group, list[Stage]] = defaultdict(list)
    for group, depth in dag.depths().items():
        shares = _is_fusable(group) and group not in leaves_temporary
        merged[depth if shares else group] += group.stages
    return Dag(merged.values())


def _attach_packing(dag: Dag) -> None:
    """Makes the copy of an operand the prologue of the contraction that alone reads it."""
    for group in dag.groups():
        if len(group.stages) == len(group.after) == 1 and isinstance(group.stages[0].op, Copy):
            (copy,), (reader,) = group.stages[0].op.results, group.after
            contractions = (stage for stage in reader.stages if stage.columns)
            if any(read.tensor is copy for stage in contractions for read in stage.reads):
                dag.merge(group, reader)


def _attach_minor_groups(dag: Dag) -> None:
    """Makes a group with little to do the epilogue, or else the prologue, of a larger one."""
    largest = {
        group: _largest(group)
        for group in dag.groups()
        if _is_fusable(group) and not any(stage.columns for stage in group.stages)
    }
    for group, size in list(largest.items()):
        if dag.group_of[group.stages[0]] is not group:
            continue
        for neighbour in (*reversed(group.before), *group.after):
            bigger = largest.get(neighbour, -1)
            if size * NEGLIGIBLE <= bigger and dag.merge(group, neighbour) is None:
                largest[dag.group_of[group.stages[0]]] = bigger
                break
