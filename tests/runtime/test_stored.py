"""A function is lowered once for all processes, unless its lowering depends on more than its IR."""

import numpy as np
import pytest
from support import assert_close, assert_same, record, run_python

import fusec
from fusec.dialects import parsing
from fusec.extend import Composite, Fusion, Match, Var, graph, register
from fusec.fusion.named import plugins
from fusec.programs import cpu
from fusec.targets.cpu import engine


@pytest.fixture
def lowerings(monkeypatch, tmp_path):
    """The cache starts empty."""
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(engine, "_addresses", {})
    return record(monkeypatch, cpu, "lower")


def function(body, type_="tensor<6xf32>"):
    return f"func.func @main(%x: {type_}) -> {type_} {{\n{body}\nfunc.return %y : {type_}\n}}"


def test_a_stored_program_keeps_what_it_assumed_of_the_sizes(lowerings, normal):
    def centred(x):
        return x - x.mean(1, keepdims=True)

    arrays, counts = [normal(*shape) for shape in [(9, 3), (900, 3000), (900, 2999)]], []
    for _ in range(2):
        jitted = fusec.jit(centred)
        for x in arrays:
            assert_close(jitted(x), centred(x.astype(float)))
        counts.append(len(lowerings))
    assert counts[0] == counts[1] >= 2


def test_functions_that_differ_in_a_zero_or_a_stride_are_told_apart(lowerings):
    x = np.full(12, -0.0, "f4")
    x[1::2] = 1
    for zero in 0.0, -0.0:
        text = function(f"%z = graph.fill {{value = {zero}}} : tensor<f32>\n%y = graph.add %x, %z")
        for view in x[:6], x[::2]:
            assert_same(fusec.compile(text)(view), view + np.float32(zero))


def test_an_error_names_the_place_in_this_source(lowerings):
    text = function("%y = graph.gather %x, %x", "tensor<6xi64>")
    for blank_lines in 0, 0, 3:
        with pytest.raises(fusec.FusecError, match=f":{blank_lines + 2}:1: an index is out"):
            fusec.compile("\n" * blank_lines + text)(np.full(6, 6))
    assert len(lowerings) == 2


def test_a_stored_program_takes_the_weights_of_its_caller(lowerings, normal):
    type_ = "tensor<32x32xf32>"
    text = function(
        f'%w = graph.parameter {{key = "w"}} : {type_}\n%y = graph.matmul %x, %w', type_
    )
    for x, w in normal(2, 2, 32, 32):
        assert_close(fusec.compile(text, parameters={"w": w})(x), x.astype(float) @ w, 1e-5)
    assert len(lowerings) == 1


def test_a_lowering_that_looks_at_a_weight_is_not_stored(lowerings, monkeypatch):
    def peeking(lowered, *rest, lower=cpu.lower):
        next(op for op in lowered.walk() if op.name == "graph.parameter").evaluate()
        return lower(lowered, *rest)

    monkeypatch.setattr(cpu, "lower", peeking)
    text = function('%w = graph.parameter {key = "w"} : tensor<6xf32>\n%y = graph.add %x, %w')
    for _ in range(2):
        fusec.compile(text, parameters={"w": (x := np.arange(6, dtype="f4"))})(x)
    assert len(lowerings) == 2


def test_a_program_whose_kernel_has_gone_is_compiled_again(lowerings, tmp_path):
    text, x = function("%y = graph.mul %x, %x"), np.arange(6, dtype="f4")
    fusec.compile(text)(x)
    for symbol in engine._addresses:
        (tmp_path / symbol).unlink()
    engine._addresses.clear()
    assert_same(fusec.compile(text)(x), x * x)
    assert len(lowerings) == 2


def test_an_edit_to_a_users_op_or_fusion_takes_effect(lowerings, monkeypatch):
    monkeypatch.setattr(plugins, "PASSES", [])
    monkeypatch.setitem(parsing.USER_OPS, "my.times", None)
    x, square = np.arange(6, dtype="f4"), function("%y = graph.mul %x, %x")
    for factor in 2, 3:

        @register
        class Times(Composite):
            name = "my.times"

            def decompose(self, x, factor=factor):
                return [x * factor]

        assert_same(fusec.compile(function("%y = my.times %x"))(x), x * factor)
    assert_same(fusec.compile(square)(x), x * x)

    @register
    class Wrong(Fusion):
        name, operands, fused = "wrong", [operand := Var()], Times
        roots = (Match(graph.mul, operand, operand),)

    assert_same(fusec.compile(square)(x), x * 3)


def test_a_second_process_neither_lowers_nor_imports_numba(tmp_path):
    script = """
        import sys
        from fusec.programs import cpu
        lower, cpu.lower = cpu.lower, lambda *given: print("lowers") or lower(*given)
        print(fusec.jit(lambda x: (x * 2).max())(np.arange(1e6)), "numba" in sys.modules)
    """
    first, second = (run_python(script, FUSEC_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert (first, second) == ("lowers\n1999998.0 True\n", "1999998.0 False\n")


def test_a_compile_without_bfloat16_does_not_wait_for_its_import(tmp_path):
    script = """
        import sys
        fusec.jit(lambda x: np.exp(x * 0.3).sum())(np.ones(99))
        print("ml_dtypes" in sys.modules)
    """
    assert run_python(script, FUSEC_CACHE_DIR=str(tmp_path)) == "False\n"
