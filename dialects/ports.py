"""A function's arguments and results as its caller sees them.

After `expand-complex`, a complex one is a tensor of floats with a last axis of pairs. The caller
still gives or gets a complex array, which is the same memory.
"""

from collections.abc import Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute

from fusec.dialects.dtypes import Array, as_complex, as_pairs
from fusec.dialects.errors import FusecError
from fusec.dialects.function import (
    argument_strides,
    read_attribute,
    set_argument_strides,
    write_attribute,
)
from fusec.dialects.index import Indices
from fusec.dialects.op import INTEGERS
from fusec.dialects.tensors import Spec, complex_spec, spec_of

_ARGUMENTS, _RESULTS = "graph.complex_arguments", "graph.complex_results"


def _complex(function: FuncOp, key: str) -> tuple[int, ...]:
    return read_attribute(function, key, INTEGERS) or ()


def mark_complex_ports(function: FuncOp, arguments: Sequence[int], results: Sequence[int]) -> None:
    for key, positions in (_ARGUMENTS, arguments), (_RESULTS, results):
        if positions:
            write_attribute(function, key, tuple(sorted({*_complex(function, key), *positions})))


def _specs(function: FuncOp, key: str, types: Sequence[Attribute]) -> list[Spec]:
    if not set(paired := _complex(function, key)) <= set(range(len(types))):
        raise FusecError(f"{key} must list positions below {len(types)}", function.location)
    return [complex_spec(x) if n in paired else x for n, x in enumerate(map(spec_of, types))]


def argument_specs(function: FuncOp) -> list[Spec]:
    return _specs(function, _ARGUMENTS, function.body.block.arg_types)


def result_specs(function: FuncOp) -> list[Spec]:
    return _specs(function, _RESULTS, function.function_type.outputs.data)


def caller_strides(spec: Spec, strides: Indices) -> Indices:
    """Returns a port's strides in the caller's elements, given those of the function's tensor."""
    if len(strides) == spec.rank:
        return strides
    assert strides[-1] == 1 or spec.size == 0, "the pairs of a complex array are interleaved"
    return tuple(step // 2 for step in strides[:-1])


def given_strides(function: FuncOp) -> list[Indices]:
    return [*map(caller_strides, argument_specs(function), argument_strides(function).values())]


def set_given_strides(function: FuncOp, strides: Sequence[Indices]) -> None:
    paired = _complex(function, _ARGUMENTS)
    own = [(*(2 * step for step in x), 1) if n in paired else x for n, x in enumerate(strides)]
    set_argument_strides(function, own)


def passed_in(function: FuncOp, arrays: Sequence[Array]) -> list[Array]:
    """Returns the caller's arrays as the function's tensors, in the same memory."""
    paired = _complex(function, _ARGUMENTS)
    return [as_pairs(x) if n in paired else x for n, x in enumerate(arrays)]


def passed_out(function: FuncOp, arrays: Sequence[Array]) -> list[Array]:
    paired = _complex(function, _RESULTS)
    return [as_complex(x) if n in paired else x for n, x in enumerate(arrays)]
