"""Ops and fusions from outside the package."""

import re
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, assert_close, assert_same

import fusec
from fusec import extend
from fusec.extend import REAL, Composite, Fusion, Match, Run, Var, graph, nn, spec_of


def test_the_walk_through(tmp_path, normal):
    page = (ROOT / "docs/extending.md").read_text()
    (section,) = (part for part in page.split("\n## ") if part.startswith("A walk-through"))
    code, text, commands = re.findall(r"```\w+\n(.*?)```", section, re.S)
    (tmp_path / "swish.py").write_text(code)
    (tmp_path / "gate.mlir").write_text(text)
    assert len([line for line in code.splitlines() if line]) <= 20
    outputs = []
    for name, *words in map(str.split, commands.splitlines()):
        module = "fusec.cli.opt" if name == "fusec-opt" else "fusec.cli.main"
        command = [sys.executable, "-c", f"from {module} import main; main()", *words]
        outputs.append(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout)
    assert "%y = my.swish %x" in outputs[0]
    assert "check passed" in outputs[1]

    extend.load(tmp_path / "swish.py")
    x = normal(1000)
    for source in (text, outputs[0]):
        assert_close(fusec.compile(source)(x), x / (1 + np.exp(-x.astype(np.float64))))
        assert fusec.compile(source).explain(x).kernels[0].ops == ["my.swish"]


def fusion(op, roots, operands, **params):
    members = {"name": "mine", "roots": roots, "fused": op, "operands": operands, "params": params}
    extend.register(type("Mine", (Fusion,), members))


def op_of(decompose, arity, **members):
    members |= {"name": "my.op", "arity": arity, "decompose": lambda self, *x: decompose(self, *x)}
    return extend.register(type("Op", (Composite,), members))


def fires(function, *arguments):
    jitted = fusec.jit(function)
    assert_close(jitted(*arguments), function(*arguments))
    return any("my.op" in kernel.ops for kernel in jitted.explain(*arguments).kernels)


def test_commuted_operands_repeated_variables_and_numbers(normal):
    x, y = Var(), Var()
    pattern = Match(graph.add, Match(graph.mul, x, x), Match(graph.mul, y, 3))
    fusion(op_of(lambda _, x, y: [x * x + y * 3], 2), [pattern], [x, y])
    a, b = normal(2, 50)
    assert fires(lambda a, b: a * a + b * 3, a, b)
    assert fires(lambda a, b: 3 * b + a * a, a, b)
    assert not fires(lambda a, b: a * b + b * 3, a, b)
    assert not fires(lambda a, b: a * a + b * 5, a, b)
    assert not fires(lambda a, b: ((square := a * a) + b * 3, square), a, b)


@pytest.mark.parametrize("number", [2.5, 258, np.inf])
def test_a_number_is_not_rounded_to_match_an_integer(number):
    x = Var()
    fusion(op_of(lambda _, x: [x * 0], 1), [Match(graph.mul, x, number)], [x])
    assert not fires(lambda a: a * 2, np.arange(9, dtype=np.int8))


def test_a_run_that_occurs_twice_is_the_same_operands(normal):
    terms = Run()
    pattern = Match(graph.mul, Match(graph.add_n, terms), Match(graph.concat, terms))

    def decompose(_, first, *others):
        return [sum(others, first) * first.apply(graph.concat, *others)]

    fusion(op_of(decompose, extend.any_number(1)), [pattern], [terms])
    a, b, c = normal(3, 1, 5)
    assert fires(lambda a, b: fusec.nn.add_n([a, b]) * np.concatenate([a, b]), a, b)
    assert not fires(lambda a, b, c: fusec.nn.add_n([a, c]) * np.concatenate([a, b]), a, b, c)


def test_a_parameter_may_be_a_list_but_must_exist(normal):
    x = Var()
    fusion(op_of(lambda _, x: [x.sum([1])], 1), [Match(graph.sum, x, axes=[1])], [x])
    assert fires(lambda a: a.sum(1), normal(3, 5))
    with pytest.raises(fusec.FusecError, match="has no parameter 'axis'"):
        Match(graph.sum, x, axis=1)


def test_runs_and_predicates(normal):
    x, scale = Var(), Var(where=lambda value: spec_of(value).rank == 0)
    pattern = Match(graph.add_n, Match(graph.neg, scale), Run(Match(graph.abs, x), fewest=2))

    def decompose(_, scale, *terms):
        return [sum(map(abs, terms), -scale)]

    fusion(op_of(decompose, extend.any_number(3)), [pattern], [scale, x])
    arrays, number = list(normal(4, 50)), normal()
    assert fires(lambda s, arrays: fusec.nn.add_n([-s, *map(abs, arrays)]), number, arrays)
    assert not fires(lambda s, arrays: fusec.nn.add_n([-s, abs(arrays[0])]), number, arrays)
    assert not fires(
        lambda s, arrays: fusec.nn.add_n([-s, *map(abs, arrays)]), arrays[0] + 1, arrays
    )
    assert not fires(lambda s, a: fusec.nn.add_n([-s, abs(a[0]), a[1], abs(a[2])]), number, arrays)


def test_runs_on_either_side_of_an_operand(normal):
    before, x, after = Run(), Var(), Run()
    pattern = Match(graph.concat, before, Match(graph.neg, x), after, axis=0)

    def decompose(_, x, *others):
        return [others[0].apply(graph.concat, -x, *others[1:])]

    fusion(op_of(decompose, extend.any_number(2)), [pattern], [x, before, after])
    assert fires(lambda a, b, c: np.concatenate([a, -b, c, a]), *normal(3, 5))


def test_several_roots_and_parameters(normal):
    x, axes = Var(), Var()
    square = Match(graph.mul, x, x)
    roots = [Match(graph.sum, square, axes=axes), Match(graph.max, square, axes=axes)]

    def decompose(self, x):
        return [(x * x).sum(self.axes), (x * x).max(self.axes)]

    fusion(op_of(decompose, 1, axes=extend.param(extend.INTEGERS)), roots, [x], axes=axes)
    a = normal(30, 40)
    assert fires(lambda a: ((a * a).max(1), (a * a).sum(1)), a)
    assert not fires(lambda a: ((a * a).max(0), (a * a).sum(1)), a)
    assert not fires(lambda a: ((a * a).max(1), (a * a).sum(1, keepdims=True)), a)


def test_roots_that_would_make_a_cycle_are_refused(normal):
    x, y = Var(), Var()
    roots = [Match(graph.neg, x), Match(graph.sub, x, y)]
    fusion(op_of(lambda _, x, y: [-x, x - y], 2), roots, [x, y])
    a, b = normal(2, 50)
    assert fires(lambda a, b: (np.exp(-a), a - b), a, b)
    assert not fires(cyclic := lambda a: a - np.exp(-a), a)
    assert "cycle" in str(fusec.jit(cyclic).explain(a))


def test_an_op_is_called_from_numpy_code(normal):
    leaky = op_of(
        lambda op, x: [x.apply(nn.relu) - (-x).apply(nn.relu) * op.slope],
        1,
        slope=extend.param(REAL),
    )
    x = normal(50)

    def layer(x):
        return extend.apply(leaky, x, slope=0.25)

    for call in (layer, fusec.jit(layer)):
        assert_same(call(x), np.where(x > 0, x, x / 4))


def test_fusec_s_own_names_are_refused():
    with pytest.raises(fusec.FusecError, match="a dialect of its own"):
        extend.register(type("Op", (Composite,), {"name": "graph.add"}))
