"""Facts about a `func.func` that are not ops: argument layouts, and what is known of its sizes."""

from collections.abc import Callable, Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue
from xdsl.rewriter import Rewriter

from fusec.dialects.control import bound_in, fold_decided, has_boundaries, inner_blocks, is_boundary
from fusec.dialects.errors import FusecError, origins
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.control import is_sized
from fusec.dialects.index import Index, Indices, evaluate, memoized, names, substitute, variable
from fusec.dialects.limits import MAX_ELEMENTS, MAX_INTEGER
from fusec.dialects.literals import Literal, LiteralAttr
from fusec.dialects.loop import PAIRS, by_name, pairs
from fusec.dialects.op import FLAG, INDICES, INTEGERS, TEXTS, Kind, Op, T, list_of
from fusec.dialects.solver import Solver
from fusec.dialects.tensors import Spec, dense_strides, spec_of, tensor_type

NOMINAL_SIZE = 256
STRIDES = "graph.strides"
_STRIDES = list_of("a list of strides for each argument", INDICES)


def functions(module: ModuleOp) -> list[FuncOp]:
    return [op for op in module.ops if isinstance(op, FuncOp)]


def entry_function(module: ModuleOp) -> FuncOp:
    """Returns the only function, or else the one called `main`."""
    found = functions(module)
    if len(found) > 1:
        found = [function for function in found if function.sym_name.data == "main"]
    if not found:
        raise FusecError(
            "the module needs exactly one func.func, or one named @main", module.location
        )
    return found[0]


def _port_names(function: FuncOp, key: str, defaults: list[str]) -> list[str]:
    stated = read_attribute(function, key, TEXTS)
    if stated is not None and len(stated) > len(defaults):
        raise FusecError(f"{key} has more than {len(defaults)} names", function.location)
    return [*(stated or ()), *defaults[len(stated or ()) :]]


def function_around(op: Operation) -> FuncOp:
    while not isinstance(op, FuncOp):
        parent = op.parent_op()
        assert parent is not None
        op = parent
    return op


def argument_names(function: FuncOp) -> list[str]:
    written = [
        (*origins(argument.location), argument.name_hint or f"arg{argument.index}")[0]
        for argument in function.args
    ]
    return _port_names(function, "graph.inputs", written)


def result_names(function: FuncOp) -> list[str]:
    count = len(function.function_type.outputs)
    return _port_names(function, "graph.outputs", [f"result{n}" for n in range(count)])


def set_port_names(function: FuncOp, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Records the names of the inputs and outputs as strings, since a model may use any name."""
    write_attribute(function, "graph.inputs", tuple(inputs))
    write_attribute(function, "graph.outputs", tuple(outputs))


def is_raisable(function: FuncOp) -> bool:
    """Returns whether its primitives may be raised to composites, which round less often."""
    return bool(read_attribute(function, "graph.raisable", FLAG))


def set_raisable(function: FuncOp, allowed: bool) -> None:
    function.attributes.pop("graph.raisable", None)
    if allowed:
        write_attribute(function, "graph.raisable", True)


def return_op(function: FuncOp) -> Operation:
    last = function.body.block.last_op
    assert last is not None
    return last


def read_attribute(function: FuncOp, key: str, kind: Kind[T]) -> T | None:
    stored = function.attributes.get(key)
    if stored is None:
        return None
    if not isinstance(stored, LiteralAttr) or not kind.accepts(stored.data):
        raise FusecError(f"{key} must be {kind.description}", function.location)
    return stored.data  # type: ignore[return-value]


def write_attribute(function: FuncOp, key: str, value: Literal) -> None:
    function.attributes[key] = LiteralAttr(value)


def argument_strides(function: FuncOp) -> dict[SSAValue, Indices]:
    """Returns each argument's strides in elements: from `graph.strides`, or else row-major."""
    stated = read_attribute(function, STRIDES, _STRIDES)
    if stated is None:
        return {arg: dense_strides(spec_of(arg).shape) for arg in function.args}
    if [len(strides) for strides in stated] != [spec_of(arg).rank for arg in function.args]:
        raise FusecError("graph.strides needs a stride for each axis", function.location)
    return dict(zip(function.args, stated, strict=True))


def set_argument_strides(function: FuncOp, strides: Sequence[Indices]) -> None:
    write_attribute(function, STRIDES, tuple(strides))


def immediate_arguments(function: FuncOp) -> list[BlockArgument]:
    """Returns the scalar arguments that `graph.immediates` says are passed by value."""
    positions = read_attribute(function, "graph.immediates", INTEGERS) or ()
    found = [arg for arg in function.args if arg.index in positions]
    if len(found) != len(positions) or any(spec_of(arg).rank for arg in found):
        raise FusecError("graph.immediates must list arguments of rank 0", function.location)
    return found


def set_immediate_arguments(function: FuncOp, positions: Sequence[int]) -> None:
    write_attribute(function, "graph.immediates", tuple(positions))


def lent_arguments(function: FuncOp) -> Sequence[int]:
    """Returns the positions in `graph.lent`, of the row-major arguments that loops update."""
    return read_attribute(function, "graph.lent", INTEGERS) or ()


def add_lent_argument(function: FuncOp, position: int) -> None:
    write_attribute(function, "graph.lent", (*lent_arguments(function), position))


def preconditions(function: FuncOp) -> Indices:
    """Returns the constraints in `graph.requires`, which must be at least 0 in any call."""
    stated = read_attribute(function, "graph.requires", INDICES) or ()
    known = {name for arg in function.args for size in spec_of(arg).shape for name in names(size)}
    if not all(names(constraint) <= known for constraint in stated):
        raise FusecError("graph.requires names a size that no argument has", function.location)
    return stated


def set_preconditions(function: FuncOp, constraints: Sequence[Index]) -> None:
    if constraints:
        write_attribute(function, "graph.requires", tuple(sorted(constraints, key=str)))


@memoized
def estimate(size: Index) -> int:
    """Returns a number for ranking choices by a size. A symbol counts as `NOMINAL_SIZE`.

    A loop's counter counts as a third of that, which is its mean in a triangular nest, or as 0
    if it would then leave nothing of the size.
    """
    if isinstance(size, int):
        return size
    values, counters = (
        dict.fromkeys(names(size), NOMINAL_SIZE),
        [x for x in names(size) if x.startswith("_i")],
    )
    typical = evaluate(size, values | dict.fromkeys(counters, NOMINAL_SIZE // 3))
    return (
        typical
        if typical > 0 or not counters
        else evaluate(size, values | dict.fromkeys(counters, 0))
    )


class Sizes(Solver):
    """The solver for a function's sizes, for the passes that choose by them.

    A function may carry example sizes in `graph.hints`. An answer that relies on them is recorded
    in `graph.assumes`, and the compiled code is used only for sizes that give the same answers.
    """

    def __init__(self, function: FuncOp) -> None:
        super().__init__()
        self.function = function
        hints = read_attribute(function, "graph.hints", PAIRS) or ()
        self.examples = {name: evaluate(size, {}) for name, size in by_name(hints).items()}
        self.assumptions = set(read_attribute(function, "graph.assumes", INDICES) or ())

    @property
    def hints(self) -> Mapping[str, int]:
        return self.examples

    def set_hints(self, hints: Mapping[str, int]) -> None:
        self.examples = dict(hints)
        write_attribute(self.function, "graph.hints", pairs({**hints}))

    def assume(self, constraint: Index) -> None:
        super().assume(constraint)
        stated = read_attribute(self.function, "graph.assumes", INDICES) or ()
        if constraint in self.assumptions and constraint not in stated:
            write_attribute(self.function, "graph.assumes", (*stated, constraint))

    def hinted(self, size: Index) -> int | None:
        """Returns the size's example, if all its symbols have hints. Nothing is assumed of it."""
        return self.example(size) if names(size) <= self.hints.keys() else None

    def at_most(self, size: Index, limit: int) -> bool:
        """Returns whether the size is certainly within the limit.

        One that lacks a hint never is.
        """
        return names(size) <= self.hints.keys() and not self.at_least(size, limit + 1)

    def at_least(self, size: Index, limit: int) -> bool:
        """Returns whether the size reaches the limit.

        Without a hint the answer is a guess, on which only speed may depend.
        """
        if names(size) and names(size) <= self.hints.keys():
            return self.holds(size - limit)
        return self.typical(size) >= limit

    def set_counts(self, counts: Mapping[str, Index]) -> None:
        """Notes the count of each counter's loop, the outermost first."""
        if counts:
            write_attribute(self.function, "graph.counts", pairs({**counts}))

    def typical(self, size: Index) -> int:
        """Returns a guess at the size, in which a loop's counter is half its count."""
        if not names(size) <= self.hints.keys():
            for counter, count in reversed(
                read_attribute(self.function, "graph.counts", PAIRS) or ()
            ):
                if counter.text in names(size):
                    size = substitute(size, {counter.text: count // 2})
        return estimate(substitute(size, self.hints))


def size_constraints(function: FuncOp) -> set[Index]:
    """Returns the constraints that hold if the function is valid and no size is 0 or overflows.

    Each is an expression of the arguments' sizes that must be at least 0. `guard-sizes` has the
    host check the other constraints.
    """
    values: list[SSAValue] = list(function.args)
    constraints: set[Index] = set()
    for op in (inner for x in function.body.ops if not is_boundary(x) for inner in x.walk()):
        values += op.results
        if isinstance(op, GraphOp):
            constraints.update(each for each, _ in op.requirements())
            constraints.update(MAX_INTEGER + x for each in op.expressions() for x in (each, -each))
    specs = set(map(spec_of, values))
    constraints.update(MAX_ELEMENTS - spec.size for spec in specs)
    sizes = {size for spec in specs for size in spec.shape}
    sizes.update(variable(name) for size in list(sizes) for name in names(size))
    bound = bound_in(function) if has_boundaries(function) else set()
    constraints.update(size - 1 for size in sizes)
    return {each for each in constraints if names(each) and bound.isdisjoint(names(each))}


def _retype(value: SSAValue, change: Callable[[Index], Index]) -> None:
    if is_sized(value.type):
        spec = spec_of(value)
        shape = tuple(map(change, spec.shape))
        if shape != spec.shape:
            Rewriter.replace_value_with_new_type(value, tensor_type(Spec(shape, spec.dtype)))


def _map_in_op(op: Operation, change: Callable[[Index], Index]) -> None:
    if isinstance(op, Op):
        op.map_expressions(change)
    try:
        for value in (*op.results, *(x for block in inner_blocks(op) for x in block.args)):
            _retype(value, change)
    except FusecError as error:
        raise FusecError(f"{op.name}: {error.cause}", op.location) from None


def substitute_in_op(op: Operation, sizes: Mapping[str, Index]) -> None:
    """Replaces sizes in the op's parameters, its results, and its blocks' arguments."""
    _map_in_op(op, lambda size: substitute(size, sizes))


def _map_in_block(block: Block, change: Callable[[Index], Index]) -> None:
    op = block.first_op
    while op is not None:
        previous = op.prev_op
        # A branch that these sizes do not take may not be valid for them, so it goes first.
        if op.regions and fold_decided(op):
            op = block.first_op if previous is None else previous.next_op
            continue
        _map_in_op(op, change)
        for inner in (x for region in op.regions for x in region.blocks):
            _map_in_block(inner, change)
        op = op.next_op


def map_sizes(function: FuncOp, change: Callable[[Index], Index]) -> None:
    """Changes every expression of sizes in the body. The result needs verifying again."""
    for argument in function.args:
        _retype(argument, change)
    _map_in_block(function.body.block, change)
    function.update_function_type()


def substitute_sizes(function: FuncOp, sizes: Mapping[str, Index]) -> None:
    """Replaces symbolic sizes throughout, as `map_sizes` does."""
    map_sizes(function, lambda size: substitute(size, sizes))
