"""Small ONNX models, written in onnx's own text format, and their results in onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from support import assert_close

import fusec
from fusec.api.compiled import as_tuple


def model(text, opset=20, **weights):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "own" : 1]>'
    parsed = onnx.parser.parse_model(f"{header} {text}")
    for name, array in weights.items():
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return parsed.SerializeToString()


def single_node(op, inputs, feeds, outputs=1, **attributes):
    """Returns a model of one of onnxruntime's ops. Inputs that are not fed are initializers, and
    None is one that is left out. The first axis of each feed is dynamic."""
    helper, names = onnx.helper, [f"y{n}" for n in range(outputs)]
    given = " ".join("" if x is None else name for name, x in inputs.items()).rstrip().split(" ")
    node = helper.make_node(op, given, names, domain="com.microsoft", **attributes)
    ports = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [None, *x.shape[1:]][: x.ndim]
        )
        for name, x in feeds.items()
    ]
    weights = [
        onnx.numpy_helper.from_array(np.asarray(inputs[name]), name)
        for name in given
        if name and name not in feeds
    ]
    graph = helper.make_graph(
        [node], "g", ports, [onnx.ValueInfoProto(name=x) for x in names], weights
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def peer(source):
    """Returns an unoptimised onnxruntime session, where each node means what the standard says."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(source, options)


def imported(source, feeds):
    """Returns the imported graph's results in the reference evaluator, which compiles nothing."""
    function, arguments = fusec.onnx.InferenceSession(source).compiled_for(feeds)
    return as_tuple(function.reference(*arguments))


def _assert_agree(results, expected, tolerance):
    for got, wanted in zip(results, expected, strict=True):
        assert got.dtype == wanted.dtype
        assert_close(got, wanted, tolerance if wanted.dtype.kind == "f" else 0)


def check_import(source, feeds, tolerance=1e-5):
    _assert_agree(imported(source, feeds), peer(source).run(None, feeds), tolerance)


def check(source, *calls, tolerance=1e-5, **options):
    """Runs each call's feeds in one session, which it returns."""
    session, expected = fusec.onnx.InferenceSession(source, **options), peer(source)
    for feeds in calls:
        _assert_agree(results := session.run(None, feeds), expected.run(None, feeds), tolerance)
        assert all(got.flags.c_contiguous for got in results)
    return session


def check_one_variant(source, *calls):
    """Runs `check`, and asserts that the general variant has served all the calls."""
    session = check(source, *calls)
    assert session._variants == [session.general]
    return session
