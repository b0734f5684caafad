"""`Resize` and `Upsample` take the elements that onnxruntime takes."""

import random

import numpy as np
import pytest
from onnx_models import check, check_import, check_one_variant, model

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


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (19, "Resize(x, , s)"),
        (19, 'Resize<mode = "linear">(x, , s)'),
        (19, 'Resize<mode = "cubic", coordinate_transformation_mode = "asymmetric">(x, , s)'),
        (10, "Resize(x, s)"),
    ],
)
def test_one_variant_serves_any_fed_scales(opset, node):
    source = model(f"g (float[n, c, h, w] x, float[4] s) => (float[] y) {{ y = {node} }}", opset)
    pairs = [*zip(SCALES, SCALES[::-1], strict=True), (1, 1), (1.01, 1.02)]
    calls = [{"x": image(9 + n, 30), "s": np.float32([1, 1, *s])} for n, s in enumerate(pairs)]
    with pytest.raises(fusec.FusecError, match="needs positive scales"):
        check_one_variant(source, *calls).run(None, calls[0] | {"s": np.float32([1, 1, 0, 2])})


def test_an_axis_whose_fed_scale_is_1_mixes_nothing(normal):
    text = (
        'g (float[n, h, w, c] x, float[4] s) => (float[] y) { y = Resize<mode = "linear">(x, , s) }'
    )
    calls = [{"x": normal(2, 5, 6, 3), "s": np.float32([1, s, 2, 1])} for s in (2, 0.7, 1.5)]
    session = check(model(text), *calls)
    assert len(session._variants) == 2
    calls[0]["x"][1], calls[0]["x"][0, ..., 2] = np.inf, np.inf
    assert np.isfinite(session.run(None, calls[0])[0][0, ..., :2]).all()


@pytest.mark.parametrize(
    "node",
    [
        "Resize<axes = [2, 3]>(x, , odd)",
        'Resize<axes = [2, 3], keep_aspect_ratio_policy = "not_larger">(x, , , sizes)',
        'Resize<coordinate_transformation_mode = "tf_crop_and_resize", mode = "linear">(x, roi, s)',
    ],
)
def test_one_variant_serves_any_image_and_window(node):
    text = f"g (float[1, 1, h, w] x, float[8] roi) => (float[] y) {{ y = {node} }}"
    source = model(text, odd=np.float32([0.7, 1.3]), sizes=[20, 31], s=np.float32([1, 1, 2, 2]))
    calls = (
        {"x": image(h, w), "roi": np.float32([0, 0, 1 / h, -0.1, 1, 1, 0.9, 3 / w])}
        for h, w in [(10, 10), (7, 33), (50, 4)]
    )
    check_one_variant(source, *calls)
