"""`fusec optimize --quantize`, and the rounding that it does."""

import re

import numpy as np
import onnx_models
import pytest
from safetensors.numpy import load_file
from support import assert_close
from weighted import model

import fusec
from fusec.api import saved
from fusec.cli.main import main
from fusec.dialects.dtypes import F16, F32, F64, I64
from fusec.dialects.function import entry_function
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.movement import Gather
from fusec.dialects.index import variable
from fusec.dialects.nn.convolution import Conv
from fusec.dialects.tensors import Spec
from fusec.transforms.parameters.rounding import rounded

ROWS = Spec((variable("N"), 128), F32)


@pytest.fixture
def optimize(tmp_path, capsys):
    """Returns a function that quantises a module, and gives the status and what was printed."""

    def run(module, *words):
        saved.save(entry_function(module), tmp_path / "source")
        with pytest.raises(SystemExit) as stop:
            main(
                ["optimize", str(tmp_path / "source"), "-o", str(tmp_path / "q"), *map(str, words)]
            )
        return stop.value.code, "".join(capsys.readouterr())

    return run


def stored_in(folder):
    (path,) = folder.glob("*.safetensors")
    return sorted(load_file(path).values(), key=lambda x: -x.nbytes)


def widened(integers, scales):
    if integers.dtype == np.uint8:
        halves = np.stack([integers & 15, integers >> 4], -1).astype(int)
        integers = np.where(halves < 8, halves, halves - 16)
    blocks = integers.reshape(len(scales), scales.size // len(scales), -1)
    return (blocks * scales.astype(float).reshape(len(scales), -1, 1)).reshape(len(scales), -1)


def error(actual, expected):
    return np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected.astype(float))


def product(x, w):
    return x.apply(MatMul, w)


@pytest.mark.parametrize(
    ("kind", "bits", "most"),
    [("int8", 8.25, 0.008), ("int8 --block-size 32", 8.5, 0.006), ("int4", 4.5, 0.085)],
)
def test_the_report_is_true_of_the_saved_model(optimize, normal, tmp_path, kind, bits, most):
    w, x = normal(128, 160), normal(50, 128)
    np.save(given := tmp_path / "x.npy", x)
    status, printed = optimize(model(product, ROWS, w=w), "--quantize", *kind.split(), given)
    stored = stored_in(tmp_path / "q")
    assert status == 0 and sum(each.nbytes for each in stored) == w.size * bits / 8
    y, seen = fusec.compile(tmp_path / "q")(x), widened(*stored).T
    assert_close(y, x @ seen)
    assert error(seen, w) < most
    assert re.findall(r"\S+%", printed) == [f"{e:.2%}" for e in (error(seen, w), error(y, x @ w))]


def test_the_search_beats_plain_rounding_and_follows_importance(normal):
    w, importance = normal(64, 256), np.where(np.arange(256) % 32, 1.0, 1000.0)
    blocks = w.reshape(-1, 32)
    scale = np.take_along_axis(blocks, abs(blocks).argmax(1)[:, None], 1) / -8
    plain = (np.clip(np.rint(blocks / scale), -8, 7) * scale).reshape(w.shape)
    searched, guided = (widened(*rounded(w, 4, 32, each)[:2]) for each in (None, importance))
    assert error(searched, w) < 0.96 * error(plain, w)
    assert error(guided[:, ::32], w[:, ::32]) < 0.6 * error(searched[:, ::32], w[:, ::32])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("bits", "most"), [(8, 0.015), (4, 0.2)])
def test_rows_of_any_magnitude_keep_their_precision(normal, bits, most):
    w = np.clip(normal(5, 64), -2, 2) / 2 * np.float32([[1e-30], [1e-7], [1], [3.4e38], [0]])
    found = rounded(w, bits, 32)
    seen = widened(found.integers, found.scales)
    assert max(map(error, seen[:4], w[:4])) < most and not seen[4].any()
    assert np.isfinite(seen.astype(np.float32)).all()
    assert found.error == pytest.approx(error(seen, w), rel=1e-3)


def test_a_table_and_its_transposed_copy_are_stored_once(optimize, normal, tmp_path):
    def build(ids, table, head):
        return table.apply(Gather, ids).apply(MatMul, head)

    table, ids = normal(300, 64), np.array([299, 0, 7])
    module = model(build, Spec((variable("N"),), I64), table=table, head=table.T.copy())
    assert optimize(module, "--quantize", "int4")[0] == 0
    seen = widened(*stored_in(tmp_path / "q"))
    assert error(seen, table) < 0.008
    assert_close(fusec.compile(tmp_path / "q")(ids), seen[ids] @ seen.T)


def test_a_weight_that_layers_share_is_stored_once(optimize, normal, tmp_path):
    module = model(lambda x, w: product(abs(product(x, w)), w), ROWS, w=normal(128, 128))
    assert optimize(module, "--quantize", "int4")[0] == 0
    seen, x = widened(*stored_in(tmp_path / "q")).T, normal(2, 128)
    assert_close(fusec.compile(tmp_path / "q", "numba")(x), abs(x @ seen) @ seen)


@pytest.mark.parametrize("dtype", [F16, F64])
def test_filters_stacks_and_weights_on_the_left(optimize, normal, tmp_path, dtype):
    def build(x, filters, bias, stack):
        return x.apply(Conv, filters, bias), stack.apply(MatMul, x)

    shapes = {"filters": (256, 64, 1), "bias": (256,), "stack": (2, 128, 64)}
    x, w = (
        normal(1, 64, 5).astype(dtype.numpy),
        {n: normal(*s).astype(dtype.numpy) for n, s in shapes.items()},
    )
    assert optimize(model(build, x, **w), "--quantize", "int4")[0] == 0
    image, stacked = fusec.compile(tmp_path / "q").reference(x)
    assert image.dtype == stacked.dtype == dtype.numpy
    assert 0.002 < error(image, w["filters"][..., 0] @ x + w["bias"][:, None]) < 0.01
    assert 0.02 < error(stacked, w["stack"] @ x) < 0.1


def test_activations_are_rounded_only_if_asked(optimize, normal, tmp_path):
    x, words = normal(3, 128), ["--activations", "int8", "--block-size", 64]
    assert optimize(model(product, ROWS, w=normal(128, 128)), "--quantize=int4", *words)[0] == 0
    blocks = x.reshape(-1, 64)
    largest = abs(blocks).max(1, keepdims=True)
    coarse = (np.rint(blocks * (127 / largest)) * (largest / 127)).reshape(x.shape)
    assert_close(fusec.compile(tmp_path / "q")(x), coarse @ widened(*stored_in(tmp_path / "q")).T)


DECODER = """g (int64[new] ids, float[past_length, 128] past) => (float[] y, float[] present) {
    x = Gather(table, ids)
    keys = MatMul(x, w)
    present = Concat<axis = 0>(past, keys)
    turned = Transpose(present)
    y = MatMul(x, turned)
}"""


def test_a_saved_decoder_serves_prompts_of_any_length_with_one_program(normal, tmp_path):
    table, w, path = normal(200, 128), normal(128, 128), tmp_path / "decoder.onnx"
    path.write_bytes(onnx_models.model(DECODER, table=table, w=w))
    with pytest.raises(SystemExit, match="0"):
        main(["optimize", str(path), "--quantize", "int8", "-o", str(tmp_path / "q")])
    session = fusec.onnx.InferenceSession(tmp_path / "q")
    for new, old in (3, 0), (11, 0), (1, 11), (1, 12):
        ids, past = np.arange(new) * 7, normal(old, 128)
        y, _ = session.run(None, {"ids": ids, "past": past})
        assert error(y, table[ids] @ np.concatenate([past, table[ids] @ w]).T) < 0.02
    assert len(session.general.compiled.executable.programs) == 2


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--quantize int8", "weight of 'w', of which 2 elements are NaN or infinite"),
        ("--quantize int8 --keep w --keep v*", r"cannot keep 'v\*'"),
        ("--quantize int8 --size M=3", "there is no size 'M'"),
        ("--activations int8", "--activations can only be used with --quantize"),
        ("x.npy", "input files can only be used with --quantize"),
    ],
)
def test_refusals_save_nothing(optimize, normal, tmp_path, words, complaint):
    w = normal(128, 128)
    w[3, 5:7] = np.nan, -np.inf
    status, printed = optimize(model(product, ROWS, w=w), *words.split())
    assert status == 1 and re.search(complaint, printed) and not (tmp_path / "q").exists()


def test_a_scale_of_the_input_is_not_rounded_with_the_weights(optimize, normal, tmp_path):
    spread, w = np.logspace(-2, 3, 128, dtype=np.float32), normal(128, 160)
    module = model(lambda x, spread, w: product(x / spread, w), ROWS, spread=spread, w=w)
    assert not optimize(module, "--quantize", "int8")[0]
    x = normal(9, 128)
    assert error(fusec.compile(tmp_path / "q")(x * spread), x @ w) < 0.01


def test_a_small_layer_beside_a_large_one_keeps_8_bits(optimize, normal, tmp_path):
    weights, x = {"large": normal(256, 160), "small": normal(256, 64)}, normal(9, 256)
    module = model(lambda x, **w: tuple(product(x, each) for each in w.values()), x, **weights)
    assert not optimize(module, "--quantize", "int4")[0]
    assert error(fusec.compile(tmp_path / "q")(x)[1], x @ weights["small"]) < 0.01


def test_a_name_to_keep_may_have_brackets(optimize, normal):
    module = model(lambda x, **w: product(x, *w.values()), ROWS, **{"w[0]": normal(128, 160)})
    status, said = optimize(module, "--quantize", "int8", "--keep", "w[0]")
    assert not status and "kept by 'w[0]'" in said


def test_tiny_activations_are_rounded_too(optimize, normal, tmp_path):
    x, w = normal(9, 128) * np.float32(2e-37), normal(128, 160) * np.float32(1e10)
    assert not optimize(model(product, ROWS, w=w), "--quantize", "int8", "--activations", "int8")[0]
    assert error(fusec.compile(tmp_path / "q")(x) * 1e27, x @ w * 1e27) < 0.03
