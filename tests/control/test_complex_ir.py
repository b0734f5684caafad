"""Complex tensors in IR text: control flow, the host, parameters, saved models and the commands."""

import numpy as np
import pytest
from xdsl.context import Context

import fusec
from fusec import extend
from fusec.cli import main
from fusec.dialects.parsing import parse
from fusec.pipelines import ExpandComplex
from fusec.runtime.compare import mismatch

TYPES = """
!z = tensor<?xcomplex<f64>, #graph.dims<N>>
!open = tensor<?xcomplex<f64>>
"""
LOOP = """
func.func @main(%z: !z, %c: tensor<complex<f64>>) -> !z {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %last = scf.for %i = %c0 to %c3 step %c1 iter_args(%w = %z) -> (!z) {
    %total = graph.sum %w
    %re = graph.real %total
    %im = graph.imag %total
    %is_less = graph.lt %re, %im
    %truth = graph.item %is_less : i1
    %new = scf.if %truth -> (!z) {
      %product = graph.mul %w, %c
      scf.yield %product : !z
    } else {
      %flipped = graph.flip %w {axes = [0]}
      %difference = graph.sub %c, %flipped
      scf.yield %difference : !z
    }
    scf.yield %new : !z
  }
  graph.assign %z, %last
  %negated = graph.neg %last
  func.return %negated : !z
}"""
HOST = """
func.func @main(%z: !z, %c: tensor<complex<f64>>) -> tensor<complex<f64>> {
  %scaled = graph.mul %z, %c
  %some, %size = graph.call_host %scaled {callee = "upper_spectrum"} : !open, tensor<f64>
  %named = graph.bind_shape %some : tensor<?xcomplex<f64>, #graph.dims<_n>>
  %squares = graph.mul %named, %named
  %total = graph.sum %squares
  %divisor = graph.cast %size : tensor<complex<f64>>
  %y = graph.div %total, %divisor
  func.return %y : tensor<complex<f64>>
}"""
WEIGHTED = """
func.func @main(%x: tensor<?x12xcomplex<f32>, #graph.dims<N>>) -> tensor<?x9xf32, #graph.dims<N>> {
  %w = graph.parameter {key = "w"} : tensor<12x9xcomplex<f32>>
  %y = graph.matmul %x, %w
  %size = graph.abs %y
  func.return %size : tensor<?x9xf32, #graph.dims<N>>
}"""


def draw(*shape, dtype=np.complex128):
    re, im = np.random.default_rng(shape).standard_normal((2, *shape))
    return (re + 1j * im).astype(dtype)


def upper_spectrum(z):
    spectrum = np.fft.fft(z)
    return spectrum[spectrum.imag > 0], np.abs(z).max()


def looped(z, c):
    for _ in range(3):
        z = z * c if z.sum().real < z.sum().imag else c - z[::-1]
    return z


@pytest.mark.parametrize("is_expanded", [False, True])
def test_loops_and_branches_carry_complex_tensors(is_expanded, target):
    module = parse(TYPES + LOOP)
    if is_expanded:
        ExpandComplex().apply(Context(), module)
    compiled = fusec.compile(str(module), target=target)
    for run in (compiled, compiled.reference):
        for c in (0.5 + 2j, np.complex128(-1j)):
            expected = looped(z := draw(74)[::-2], c)
            assert mismatch(run(z, c), -expected) is mismatch(z, expected) is None


def test_the_host_takes_and_gives_complex_arrays(target):
    extend.host_function("upper_spectrum")(upper_spectrum)
    some, size = upper_spectrum((z := draw(21)) * 2j)
    actual = fusec.compile(TYPES + HOST, target=target)(z, 2j)
    assert mismatch(actual, np.asarray((some**2).sum() / size)) is None


def test_a_saved_model_has_complex_weights(tmp_path):
    x, w = draw(50, 12, dtype=np.complex64), draw(12, 9, dtype=np.complex64)
    assert mismatch(fusec.compile(WEIGHTED, parameters={"w": w})(x), abs(x @ w)) is None
    (text := tmp_path / "f.mlir").write_text(WEIGHTED)
    saved = tmp_path / "saved"
    for words in (
        ("optimize", text, "--parameters", "random", "-o", saved),
        ("run", saved, "--check"),
    ):
        with pytest.raises(SystemExit) as caught:
            main.main([*map(str, words)])
        assert caught.value.code == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%y = graph.maximum %z, %z", "takes i1 or signed integer or unsigned integer or float"),
        ("%y = graph.fill {value = 1.0} : !z", "join two real tensors with graph.complex"),
        ("%y = graph.as_complex %z", "along a last axis of 2"),
    ],
)
def test_what_has_no_meaning_is_an_error(line, message):
    text = f"{TYPES}func.func @main(%z: !z) -> !z {{\n{line}\nfunc.return %y : !z\n}}"
    with pytest.raises(fusec.FusecError, match=message):
        fusec.compile(text)
