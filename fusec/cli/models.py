"""The default inputs on which the commands run a whole model."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fusec.api.onnx.session import InferenceSession
from fusec.cli.inputs import choose_sizes, random_inputs
from fusec.dialects.dtypes import Array
from fusec.dialects.function import set_port_names
from fusec.dialects.graph.elementwise import Cast
from fusec.dialects.graph.movement import Gather, View
from fusec.dialects.index import names
from fusec.dialects.tensors import Spec, spec_of, tensor_type
from fusec.frontends.onnx.sizes import Sizes

BATCH, LENGTH, IMAGE_SIDE = 1, 32, 224


def signature(session: InferenceSession) -> FuncOp:
    """Returns a function with the model's inputs, related to each other as far as is known."""
    if session.general is not None:
        return session.general.compiled.executable.function
    ports = [replace(port, dims=port.dims or ()) for port in session.get_inputs()]
    shapes = Sizes(ports, None).shapes
    function = FuncOp("main", ([tensor_type(Spec(shapes[p.name], p.dtype)) for p in ports], []))
    set_port_names(function, [port.name for port in ports], [])
    return function


def _usual_sizes(function: FuncOp) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for spec in map(spec_of, function.args):
        is_image = spec.rank == 4 and spec.dtype.is_float and spec.shape[1] in (1, 3)
        is_image = is_image and not isinstance(spec.shape[3], int)
        for axis, size in enumerate(spec.shape):
            usual = BATCH if axis == 0 else IMAGE_SIDE if is_image else LENGTH
            # A decoder starts with an empty cache, which then suits a mask of the usual length.
            is_cache = spec.dtype.is_float and str(size).startswith("past_")
            sizes = dict.fromkeys(names(size), 0 if is_cache else usual) | sizes
    return sizes


def _table_lengths(value: SSAValue) -> list[int]:
    """Returns the lengths of the tables that the value indexes, as token ids do."""
    found: list[int] = []
    for use in value.uses:
        if isinstance(op := use.operation, Gather) and use.index:
            length = op.operand_specs[0].shape[use.index - 1]
            found += [length] if isinstance(length, int) else []
        elif isinstance(op, View | Cast):
            found += _table_lengths(op.result)
    return found


def random_feeds(function: FuncOp, given: Mapping[str, int], seed: int) -> list[Array]:
    """Returns random inputs for a model.

    Integers that index a table range over it, and others, such as masks, are all 1.
    """
    sizes = choose_sizes(function, _usual_sizes(function) | dict(given))
    arrays, generator = random_inputs(function, sizes, seed), np.random.default_rng(seed)
    for argument, array in zip(function.args, arrays, strict=True):
        if not (dtype := spec_of(argument).dtype).is_float:
            lengths = _table_lengths(argument)
            limit = min(*lengths, int(dtype.limits[1])) if lengths else 0
            array[...] = generator.integers(limit, size=array.shape) if limit else 1
    return arrays
