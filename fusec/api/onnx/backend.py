"""`fusec.onnx.Backend`: the onnx package's interface to a runtime."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusec.api.onnx.session import InferenceSession, has_gpu
from fusec.dialects.errors import FusecError
from fusec.frontends.onnx import reader  # First, as it says how to install onnx.

# isort: split
import onnx
from onnx.backend import base


class Prepared(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._outputs = base.namedtupledict("Outputs", [x.name for x in session.get_outputs()])

    def __reduce__(self) -> tuple[Any, ...]:
        return Prepared, (self.session,)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Runs the model on a dict of inputs, on a list of them in order, or on the only one."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [port.name for port in self.session.get_inputs()]
            if len(given) != len(names):
                raise FusecError(f"the model takes {len(names)} inputs, got {len(given)}")
            inputs = dict(zip(names, given, strict=True))
        return self._outputs(*self.session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device)
        except FusecError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        return Prepared(InferenceSession(model, target=device.partition(":")[0].lower()))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        helper = onnx.helper
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", reader.NEWEST_OPSET))
        graph = helper.make_graph([node], "node", declared, outputs)
        model = onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=[opset]))
        return cls.prepare(model, device).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return has_gpu() if device.partition(":")[0] == "CUDA" else device == "CPU"
