"""What a user's `mypy --strict` must see. It reports any `type: ignore` that is not needed."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import fusec
from fusec import nn

Floats = NDArray[np.float32]


@fusec.jit
def scaled(x: Floats, by: float = 2.0) -> Floats:
    return nn.gelu(x * by)


class Layer:
    @fusec.jit(target="cpu")
    def forward(self, x: Floats) -> tuple[Floats, Floats]:
        return x, x


def use(x: Floats) -> None:
    assert_type(scaled(x, by=3), Floats)
    assert_type(Layer().forward(x), tuple[Floats, Floats])
    assert_type(nn.softmax(x), NDArray[Any])
    assert_type(scaled.explain(x).kernels[0].ops, list[str])
    assert_type(fusec.onnx.InferenceSession("model.onnx").run(None, {"x": x}), list[NDArray[Any]])
    scaled(x, times=3)  # type: ignore[call-arg]
    Layer().forward()  # type: ignore[call-arg]
    fusec.compile(3)  # type: ignore[arg-type]
    fusec.git(use)  # type: ignore[attr-defined]
