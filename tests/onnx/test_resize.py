"""`Resize` and `Upsample` take the elements that onnxruntime takes."""

import random

import numpy as np
import pytest
from onnx_models import check, check_import, model

import fusec

SCALES = [1 / 3, 0.8, 1.1, 0.3, 0.6, 0.7, 0.9, 1.2, 1.7, 2 / 3, 10 / 3, 1 / 7, 0.5, 1, 1.5, 2, 3]
COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


def image(height, width):
    return np.random.default_rng(0).random((1, 1, height, width), np.float32)


def test_a_third_takes_every_third_element():
    node = 'Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , s)'
    source = model(f"g (float[n] x) => (float[] y) {{ y = {node} }}", s=np.float32([1 / 3]))
    (y,) = fusec.onnx.InferenceSession(source).run(None, {"x": np.arange(12, dtype=np.float32)})
    assert y.tolist() == [0, 3, 6, 9]


@pytest.mark.parametrize("how", COORDINATES)
def test_scales_and_sizes(how):
    draw = random.Random(how)
    for _ in range(40):
        mode, shape = (
            draw.choice(["nearest"] * 4 + ["linear", "cubic"]),
            draw.sample(range(7, 99), 2),
        )
        attributes = f'mode = "{mode}", nearest_mode = "{draw.choice(ROUNDINGS)}"'
        attributes += f', coordinate_transformation_mode = "{how}", axes = [2, 3]'
        attributes += f", antialias = {int(mode != 'nearest' and draw.random() < 0.5)}"
        inputs, weights = "x, roi, s", {"roi": np.float32([0.1, -0.2, 0.9, 0.7])}
        # onnxruntime does not crop an axis that keeps its length.
        crops = how == "tf_crop_and_resize"
        weights["s"] = np.float32(
            draw.sample([x for x in SCALES if not crops or not 1 <= x < 1.2], 2)
        )
        if draw.random() < 0.5:
            policy = draw.choice(["stretch", "not_larger", "not_smaller"][: 1 if crops else 3])
            attributes += f', keep_aspect_ratio_policy = "{policy}"'
            inputs, weights["s"] = (
                "x, roi, , s",
                draw.sample([n for n in range(1, 99) if n not in shape], 2),
            )
        text = (
            f"g (float{[1, 1, *shape]} x) => (float[] y) {{ y = Resize<{attributes}>({inputs}) }}"
        )
        check_import(model(text, 19, **weights), {"x": image(*shape)}, 3e-5)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("opset", [7, 9, 10])
def test_before_opset_11(opset, mode):
    for scale in (x for x in SCALES if x >= 1 or opset == 10):
        node = {
            7: f'Upsample<mode = "{mode}", scales = [1.0, 1.0, 1.3, {float(scale)}]>(x)',
            9: f'Upsample<mode = "{mode}">(x, s)',
            10: f'Resize<mode = "{mode}">(x, s)',
        }[opset]
        text = f"g (float[1, 1, 10, 60] x) => (float[] y) {{ y = {node} }}"
        check_import(model(text, opset, s=np.float32([1, 1, 1.3, scale])), {"x": image(10, 60)})


@pytest.mark.parametrize("how", COORDINATES[:-1])
def test_one_kernel_serves_any_sizes(how):
    text = f"""g (float[1, 1, h, w] x, float[1, 1, a, b] like) => (float[] y) {{
        sizes = Shape(like)
        y = Resize<coordinate_transformation_mode = "{how}">(x, , , sizes)
    }}"""
    sizes = np.random.default_rng(0).integers(1, 70, (60, 4))
    calls = [{"x": image(h, w), "like": image(a, b)} for h, w, a, b in [*sizes, (5, 6, 5, 9)]]
    check(model(text), *calls, tolerance=0)


def test_an_image_that_keeps_its_shape_is_copied():
    text = 'g (float[1, 1, h, w] x) => (float[] y) { y = Resize<mode = "linear">(x, , s) }'
    calls = [{"x": image(*shape)} for shape in [(5, 7), (5, 8), (16, 3)]]
    assert check(model(text, s=np.float32([1, 1, 1.125, 1.125])), *calls).general
