"""Graphs with parameters, written as Python."""

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

from fusec.dialects.dtypes import BY_NUMPY_NAME
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.parameters import parameter
from fusec.dialects.tensors import Spec, tensor_type
from fusec.dialects.verify import verify
from fusec.pipelines import FoldParameters
from fusec.transforms import remarks


def model(build, *examples, **weights):
    """Returns a module from `build`, which takes a tensor per example, then weights by name."""
    specs = [
        x if isinstance(x, Spec) else Spec(x.shape, BY_NUMPY_NAME[x.dtype.name]) for x in examples
    ]
    block = Block(arg_types=map(tensor_type, specs))
    builder = GraphBuilder(block.add_op)
    named = {key: parameter(builder, key, np.asarray(array)) for key, array in weights.items()}
    results = build(*(Tensor(builder, x) for x in block.args), **named)
    values = [x.value for x in (results if isinstance(results, tuple) else [results])]
    block.add_op(ReturnOp(*values))
    return ModuleOp([FuncOp("main", (block.arg_types, [x.type for x in values]), Region(block))])


def folded(module):
    """Returns a copy after the parameter passes, and their remarks."""
    copy = module.clone()
    with remarks.collect() as said:
        FoldParameters().apply(Context(), copy)
    verify(copy)
    return copy, said


def op_names(module):
    """Returns the names of the ops that compute something."""
    names = (op.name for op in module.walk())
    return [n for n in names if n.startswith(("graph.", "nn.")) and n != "graph.parameter"]
