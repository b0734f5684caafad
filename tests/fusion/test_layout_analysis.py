"""The analysis predicts the strides that results really get."""

import numpy as np
import pytest

import fusec
from fusec.dialects.function import entry_function, return_op, set_argument_strides
from fusec.dialects.parsing import parse
from fusec.transforms.layout_analysis import LayoutAnalysis

CASES = {
    "follows its operand": "%y = graph.exp %turned",
    "goes by the majority": "%0 = graph.add %turned, %turned  %y = graph.select %flags, %0, %plain",
    "ignores a broadcast": "%0 = graph.sum %plain {axes = [0]}  %y = graph.mul %0, %turned",
    "sees through views": "%0 = graph.flip %turned {axes = [1]}  %y = graph.neg %0",
    "keeps a reduction's other axes": "%y = graph.max %turned {axes = [1], keepdims = true}",
    "looks into a composite": "%y = nn.softmax %turned",
    "takes a copy's order": "%0 = graph.copy %plain {order = [1, 2, 0]}  %y = graph.neg %0",
    "follows a concatenation": "%y = graph.concat %turned, %turned {axis = 1}",
}


@pytest.mark.parametrize("name", CASES)
def test_the_prediction_is_the_layout_of_the_result(normal, name):
    shape = {"keeps": "6x1x8", "concat": "6x14x8"}
    result = next((each for word, each in shape.items() if word in name), "6x7x8")
    module = parse(f"""!t = tensor<6x7x8xf32>  !r = tensor<{result}xf32>
        func.func @main(%plain: !t, %turned: !t, %flags: tensor<6x7x8xi1>) -> !r {{
        {CASES[name]}  func.return %y : !r }}""")
    arrays = normal(6, 7, 8), normal(8, 7, 6).T, normal(8, 7, 6).T > 0
    actual = fusec.compile(module)(*arrays)
    function = entry_function(module)
    set_argument_strides(function, [tuple(n // x.itemsize for n in x.strides) for x in arrays])
    predicted = np.array(LayoutAnalysis().strides(return_op(function).operands[0]))
    is_long = np.array(actual.shape) > 1
    assert not actual.flags.c_contiguous
    assert list(predicted[is_long] * actual.itemsize) == list(np.array(actual.strides)[is_long])
