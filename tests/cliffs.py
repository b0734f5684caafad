"""Compiles random layers for each set of vector instructions, and looks for cliffs in their loops.

    python tests/cliffs.py [FIRST [COUNT]] [--processor NAME] [--show]

Each is a product, a convolution or a reduction on dense arguments, with elementwise neighbours.
None has any need of a gather, an integer division, scalar arithmetic or a spill in a hot loop.
"""

import argparse
import math
import sys

import numpy as np
from drawing import UNCUT, Drawing
from hot_loops import apply_passes, cliffs, loops_of
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

from fusec.dialects.dtypes import BF16, F16, F32, F64
from fusec.dialects.function import Sizes
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.composites import ArgMax, MatMul, Mean, Var
from fusec.dialects.graph.parameters import parameter
from fusec.dialects.graph.reductions import Max, Sum
from fusec.dialects.index import variable
from fusec.dialects.nn.activations import Gelu, Relu, Sigmoid, Silu
from fusec.dialects.nn.channels import BatchNorm
from fusec.dialects.nn.convolution import Conv, ConvTranspose
from fusec.dialects.nn.convolution_gradients import ConvInputGrad, ConvWeightGrad
from fusec.dialects.nn.norms import GroupNorm, LayerNorm, RmsNorm
from fusec.dialects.nn.pools import AvgPool, MaxPool
from fusec.dialects.nn.softmax import LogSoftmax, Softmax
from fusec.dialects.target import set_target
from fusec.dialects.tensors import Spec, tensor_type
from fusec.pipelines import Fuse, LowerToCpu, PrepareWeights
from fusec.targets.cpu.processors import CPUS

PROCESSORS = "sse", "avx2", "avx512", "neon"
WIDTHS = [24, 40, 48, 50, 64, 72, 80, 93, 96, 100, 130, 144, 200, 288, 320, 333, 384, 600, 864]
CHANNELS = [16, 24, 32, 40, 48, 56, 64, 72, 96, 100, 144]
ROWS = [49, 77, 100, 197, 291, 577, 1031]
SIDES = [13, 14, 19, 28, 31, 40, 57]


class Layer(Drawing):
    """A function of one main op and its neighbours. `sizes` has a value for each symbol."""

    def __init__(self, seed):
        super().__init__(seed, UNCUT)
        self.block, self.sizes = Block(), {}
        self.builder = GraphBuilder(self.block.add_op)
        self.dtype = self.pick([F32] * 9 + [F64, F16, BF16])
        self.symbolic_share, self.has_hints = self.pick([0, 0.5, 1]), self.chance(0.5)
        products = [self.dense, self.dense, self.gated, self.batched]
        windows = [self.conv, self.conv, self.conv, self.conv_gradient, self.pool]
        reductions = [self.reduction, self.reduction, self.norm, self.image_norm]
        main = self.pick([*products, *windows, *reductions])
        self.kind = main.__name__
        y = main()
        for _ in range(self.pick([0, 1, 2, 3]) if y.dtype.is_float else 0):
            y = self.neighbour(y)
        self.block.add_op(ReturnOp(y.value))
        self.function = FuncOp("main", (self.block.arg_types, [y.value.type]), Region(self.block))

    def size(self, choices):
        if not self.chance(self.symbolic_share):
            return self.pick(choices)
        self.sizes[name := "NSTUVW"[len(self.sizes)]] = self.pick(choices)
        return variable(name)

    def argument(self, *shape):
        type_ = tensor_type(Spec(shape, self.dtype))
        return Tensor(self.builder, self.block.insert_arg(type_, len(self.block.args)))

    def input(self, *shape):
        x = self.argument(*shape)
        return self.neighbour(x) if self.chance(0.25) else x

    def weight(self, *shape):
        if not all(isinstance(n, int) for n in shape) or self.chance(0.4):
            return self.argument(*shape)
        values = np.resize(np.arange(1, 8).astype(self.dtype.numpy), shape)
        return parameter(self.builder, f"w{self.random.getrandbits(32)}", values)

    def neighbour(self, x):
        kind = self.random.randrange(4)
        if kind < 2 or not x.rank:
            return x.apply(self.pick([Relu, Relu, Gelu, Silu, Sigmoid, ew.Tanh]))
        axis = 1 if x.rank == 4 else x.rank - 1
        is_bias = kind == 2
        other = (
            self.weight(x.shape[axis]).along(axis, x.rank) if is_bias else self.argument(*x.shape)
        )
        return x.apply(self.pick([ew.Add, ew.Mul]), other)

    def swapped(self, x):
        return x.transpose([*range(x.rank - 2), x.rank - 1, x.rank - 2])

    def matrix(self, make, *shape):
        """Returns a matrix of this shape, which may be stored transposed."""
        if self.chance(0.3):
            return self.swapped(make(*shape[:-2], shape[-1], shape[-2]))
        return make(*shape)

    def dense(self):
        rows, terms = self.size([1, 2, 5, 13, *ROWS]), self.pick(WIDTHS)
        x = self.matrix(self.input, rows, terms)
        return x.apply(MatMul, self.matrix(self.weight, terms, self.pick(WIDTHS)))

    def gated(self):
        x, columns = self.input(self.size(ROWS), self.pick(WIDTHS)), self.pick(WIDTHS)
        gate, up = (x.apply(MatMul, self.matrix(self.weight, x.shape[1], columns)) for _ in "gu")
        return gate.apply(Silu) * up

    def batched(self):
        heads, rows = self.size([2, 3, 9]), self.size(ROWS[:5])
        terms, columns = self.pick([(rows, self.pick(WIDTHS[:9])), (self.pick(WIDTHS[:9]), rows)])
        a = self.matrix(self.input, heads, rows, terms)
        return a.apply(MatMul, self.matrix(self.argument, heads, terms, columns))

    def image(self, channels, axes=2):
        batch = self.size([1, 2, 3])
        space = [self.size(SIDES if axes > 1 else ROWS) for _ in range(axes)]
        return self.image_of(batch, channels, *space)

    def image_of(self, batch, channels, *space):
        """Returns an argument whose channels lie first or last in memory."""
        if self.chance(0.5):
            return self.input(batch, channels, *space)
        axes = len(space)
        return self.argument(batch, *space, channels).transpose([0, axes + 1, *range(1, axes + 1)])

    def conv(self, ops=(*[Conv] * 6, ConvTranspose)):
        channels, axes = self.pick([3, *CHANNELS]), self.pick([2, 2, 2, 1])
        x, side = self.image(channels, axes), self.pick([1, 3, 3, 3, 5, 7])
        groups = self.pick([1, 1, 1, 1, math.gcd(channels, 2), channels if channels > 3 else 1])
        outputs = channels if groups == channels else self.pick(CHANNELS)
        op = self.pick(ops)
        leading = (outputs, channels // groups) if op is Conv else (channels, outputs // groups)
        padding = (self.pick([0, side // 2, side // 2]),) * axes
        params = {"stride": (self.pick([1, 1, 2]),) * axes, "before": padding, "after": padding}
        return x.apply(op, self.weight(*leading, *(side,) * axes), groups=groups, **params)

    def conv_gradient(self):
        op = (y := self.conv([Conv])).value.owner
        operands = (Tensor(self.builder, each) for each in op.operands)
        dy = self.image_of(*y.shape)
        params = {name: getattr(op, name) for name in ("stride", "before", "after", "groups")}
        return dy.apply(self.pick([ConvInputGrad, ConvWeightGrad]), *operands, **params)

    def pool(self):
        side, stride = self.pick([(2, 2), (3, 2), (3, 1)])
        padding = (self.pick([0, side // 2]),) * 2
        params = {"size": (side,) * 2, "stride": (stride,) * 2, "before": padding, "after": padding}
        return self.image(self.pick(CHANNELS)).apply(self.pick([MaxPool, AvgPool]), **params)

    def box(self):
        sides = self.pick([(ROWS, WIDTHS), (ROWS, SIDES), (CHANNELS, SIDES, WIDTHS)])
        return self.input(*map(self.size, sides))

    def reduction(self):
        x = self.box()
        axes = sorted({self.random.randrange(x.rank) for _ in range(self.pick([1, 1, 2]))})
        op = self.pick([Sum, Mean, Var, Max, ArgMax])
        y = x.reduce(op, axes, keepdims := self.chance(0.5))
        return x - y if keepdims and op is not ArgMax else y

    def norm(self):
        x = self.box()
        if self.chance(0.5):
            return x.apply(self.pick([Softmax, LogSoftmax]), axis=self.pick([-1, -1, -2]))
        return x.apply(self.pick([LayerNorm, RmsNorm])) * self.weight(x.shape[-1])

    def image_norm(self):
        x = self.conv() if self.chance(0.3) else self.image(self.pick(CHANNELS))
        if self.chance(0.5):
            return x.apply(GroupNorm, groups=math.gcd(x.shape[1], 8))
        vectors = (self.argument(x.shape[1]) for _ in range(4))
        return self.builder.results(BatchNorm, x, *vectors)[0]

    def __str__(self):
        hints = "known" if self.has_hints else "unknown"
        return f"// Seed {self.seed}, at sizes {self.sizes} that are {hints}\n{self.function}"


def lowered(function, target, hints=None):
    """Returns a module with the function lowered for a processor, which the host need not be."""
    module = ModuleOp([function := function.clone()])
    set_target(module, target)
    apply_passes(module, [PrepareWeights()])
    if hints:
        Sizes(function).set_hints(hints)
    apply_passes(module, [Fuse(target="cpu"), LowerToCpu(fused=True)])
    return module


def cliffs_of(layer, processor):
    module = lowered(layer.function, CPUS[processor], layer.has_hints and layer.sizes)
    return cliffs(loops_of(module, CPUS[processor], layer.sizes))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("count", type=int, nargs="?", default=1000)
    parser.add_argument("--processor", choices=CPUS, help="by default each seed takes the next")
    parser.add_argument("--show", action="store_true", help="print each graph and its worst loop")
    options, failures = parser.parse_args(), 0
    for seed in range(options.first, options.first + options.count):
        layer, processor = Layer(seed), options.processor or PROCESSORS[seed % len(PROCESSORS)]
        for kind, worst, share in cliffs_of(layer, processor):
            failures += 1
            print(f"{seed} {processor} {layer.kind}: {kind}, {share:.0%}, in {worst.name}")
            if options.show:
                print(layer, worst, sep="\n")
    return f"{failures} cliffs" if failures else 0


if __name__ == "__main__":
    sys.exit(main())
