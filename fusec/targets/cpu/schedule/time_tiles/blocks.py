"""Replaces a host loop with a loop over blocks of its steps, which launches the tiles."""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import ArrayAttr, FusedLoc, NoneAttr, i1
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import host
from fusec.dialects.control import host_ops
from fusec.dialects.graph.control import Bind, Holds, Size
from fusec.dialects.index import Expr, Index, ceildiv, minimum
from fusec.lowering.calls import calls_to
from fusec.targets.cpu.schedule.time_tiles import builder as kernel_sizes
from fusec.targets.cpu.schedule.time_tiles.builder import TileBuilder
from fusec.transforms.patterns import OpT


def _phases(tiles: TileBuilder, work: Index, steps: Index) -> list[dict[Expr, Index]]:
    """Returns the sizes of each launch of a block. `work` is that of one step."""
    skew, tasks, height = tiles.skews[0], tiles.geometry.tasks, tiles.geometry.sides[0]
    spread = skew.spread(steps)
    between = work // skew.length * (spread * tasks // 2) * steps
    phases = [(1, 0, tasks, ceildiv(ceildiv(skew.length, tasks), height), work * steps - between)]
    if spread != 0:
        phases.append((0, 0, tasks, ceildiv(spread, height), between))
    if tiles.state:
        phases.append((0, 1, 1, 1, steps))
    return [dict(zip(kernel_sizes.PHASE, phase, strict=True)) for phase in phases]


class BlockLoop:
    """Builds the host's ops before the loop whose steps the tiles take."""

    def __init__(self, tiles: TileBuilder) -> None:
        self.tiles, self.step, self.op = tiles, tiles.step, tiles.step.op
        self.outside: dict[SSAValue, SSAValue] = dict(
            zip(self.step.carried, self.op.iter_args, strict=True)
        )
        """The tensor that each of the step's own starts as."""

    def _add(self, op: OpT, block: Block | None = None) -> OpT:
        op.location = self.op.location
        Rewriter.insert_op(op, InsertPoint.at_end(block) if block else InsertPoint.before(self.op))
        return op

    def size(self, value: Index) -> SSAValue:
        return self._add(Size.make((), [self.op.ub.type], value=value)).result

    def build(self, count: Index, counter: Expr, work: Index) -> list[SSAValue]:
        """Takes `count` steps, and returns the tensors that the loop then carries."""
        tiles, depth = self.tiles, self.tiles.geometry.depth
        for alloc in self.step.allocations:
            if alloc.result not in self.step.private:
                Rewriter.insert_op(alloc.clone(self.outside), InsertPoint.before(self.op))
        swapped = list(dict.fromkeys(x for pair in tiles.swaps for x in pair))
        block = Block(arg_types=[self.op.ub.type, *(x.type for x in swapped)])
        self._add(Bind.make(block.args[:1], size=counter), block)
        holders: dict[SSAValue, SSAValue] = dict(zip(swapped, block.args[1:], strict=True))
        steps = minimum(depth, count - counter * depth)
        taken = {kernel_sizes.FIRST: counter * depth, kernel_sizes.STEPS: steps}
        operands = [(self.outside | holders).get(x, x) for x in tiles.storage.operands]
        for phase in _phases(tiles, work, steps):
            sizes = {name.text: size for name, size in (taken | phase).items()}
            self._launch(calls_to(tiles.kernel, [(operands, sizes)]), steps, block)
        for check in self.step.checks:
            block.add_op(check.clone(dict(self.outside)))
        for turn in range(1, tiles.period):
            holders = self._trade_if(steps % tiles.period - turn, holders, block)
        self._add(scf.YieldOp(*holders.values()), block)

        low, high, step = map(self.size, (0, ceildiv(count, depth), 1))
        blocks = self._add(scf.ForOp(low, high, step, [self.outside[x] for x in swapped], block))
        final = self.outside | dict(zip(swapped, blocks.results, strict=True))
        return [final[x] for x in self.step.carried]

    def _launch(self, calls: Sequence[Operation], steps: Index, block: Block) -> None:
        launch = self._add(host.Launch.make(steps=steps), block)
        launch.body.add_ops(calls)
        replaced = (x.location for x in host_ops(self.op.body.block) if isinstance(x, host.Launch))
        launch.location = FusedLoc(ArrayAttr(replaced), NoneAttr())

    def _trade_if(
        self, constraint: Index, holders: dict[SSAValue, SSAValue], block: Block
    ) -> dict[SSAValue, SSAValue]:
        """Passes the tensors on as one more step would, where the constraint holds."""
        holds = self._add(Holds.make((), [i1], constraint=constraint), block).result
        then, otherwise = (
            [scf.YieldOp(*x.values())] for x in (self.tiles.traded(holders), holders)
        )
        branch = self._add(scf.IfOp(holds, [x.type for x in holders], then, otherwise), block)
        return dict(zip(holders, branch.results, strict=True))
