"""Any description of a target gives right results, and code for one is never used for another."""

import os
from dataclasses import replace

import numpy as np
import pytest
import random_models
import random_programs
from support import assert_close, run_python

import fusec
from fusec.costs import cost_model
from fusec.dialects.parsing import parse
from fusec.dialects.target import GENERIC, L1, MEMORY, set_target, target_of
from fusec.targets.cpu import description, engine
from fusec.targets.cpu.processors import NEOVERSE_V2, SSE, ZEN3, ZEN5
from fusec.targets.selection import PROCESSORS

ODD = {
    "tiny caches": replace(SSE, cache_bytes=(64, 256, 1024), line_bytes=16),
    "huge caches": replace(ZEN5, cache_bytes=(1 << 24, 1 << 28, 1 << 36)),
    "long lines": replace(NEOVERSE_V2, cache_bytes=(3000, 10_000, 10_000), line_bytes=256),
    "slow and narrow": replace(
        ZEN3,
        registers=4,
        arithmetic_units=1,
        arithmetic_latency=1,
        bandwidths=(1, 1, 1, 1),
        latencies=(1, 1, 1, 1),
        launch_nanoseconds=1,
        cores=1,
    ),
    "many cores": replace(ZEN5, cores=1000, arithmetic_latency=7, launch_nanoseconds=10**6),
}


def streams_and_reductions(x):
    weights = np.exp(x - x.max(0))
    return weights / weights.sum(0), x.sum(), x.var(1), np.ascontiguousarray(x.T), x > 0


def products(x):
    return x[:5] @ x[:203], x @ x[:203], x @ x[:3].T, x.T @ x


@pytest.mark.parametrize("function", [streams_and_reductions, products])
@pytest.mark.parametrize("name", ODD)
def test_an_odd_description_gives_right_results(name, function, schedule_for, normal):
    schedule_for(ODD[name])
    x = normal(301, 203)
    expected = function(x.astype(np.float64))
    for actual, wanted in zip(fusec.jit(function)(x), expected, strict=True):
        assert np.abs(actual - wanted * 1.0).max() <= 2e-6 * max(np.abs(wanted).max(), 1)


@pytest.mark.parametrize(("seed", "name"), [*enumerate(ODD)])
def test_random_graphs_with_an_odd_description(seed, name, schedule_for):
    schedule_for(ODD[name])
    for offset in (2000, 2100):
        random_programs.check(seed + offset, "profit")
    random_models.check(seed + 2000)


def test_the_description_is_part_of_the_cache_key(schedule_for, normal):
    x, counts = normal(1000), []
    for caches in (1 << 25, 1 << 25, (1 << 25) + 1):
        schedule_for(replace(ZEN3, cache_bytes=(1 << 15, 1 << 19, caches)))
        assert_close(fusec.jit(lambda x: x * x - 7)(x), x * x - 7)
        counts.append(engine.compiled_count)
    assert counts[0] == counts[1] < counts[2]


def test_the_hosts_description_does_not_depend_on_the_threads():
    script = """
    import os
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    from fusec.targets.cpu.description import host
    print(host())
    """
    if not hasattr(os, "sched_setaffinity"):
        pytest.skip("a process cannot choose its cores here")
    assert run_python(script, FUSEC_NUM_THREADS="1") == f"{description.host()}\n"


def test_caches_are_read_from_the_system_where_it_lists_them(tmp_path):
    listed = [("1", "Data", "48K"), ("1", "Instruction", "64K"), ("2", "Unified", "unknown")]
    listed += [("3", "Unified", "8192K"), ("4", "Unified", "131072K")]
    for number, entry in enumerate(listed):
        (folder := tmp_path / f"index{number}").mkdir()
        for name, text in zip(("level", "type", "size"), entry, strict=True):
            (folder / name).write_text(f"{text}\n")
    assert description.with_caches_in(tmp_path, ZEN3).cache_bytes == (48 << 10, 512 << 10, 8 << 20)
    assert description.with_caches_in(tmp_path / "missing", ZEN3) == ZEN3


@pytest.mark.skipif(not description.is_x86(), reason="these are x86 processors")
@pytest.mark.parametrize("target", [SSE, ZEN3, PROCESSORS["avx512"]], ids=lambda each: each.name)
def test_a_named_description_has_the_instructions_that_llvm_uses(target):
    detected = description.described(target.llvm_name, "")
    assert (detected.vector_bits, detected.instructions) == (
        target.vector_bits,
        target.instructions,
    )


def module_with(fields):
    return parse(f"module attributes {{target.description = #target.description<{fields}>}} {{}}")


def test_a_description_is_read_back_from_its_text():
    assert target_of(module_with("{cores = 3}")) == replace(GENERIC, cores=3)
    for target in PROCESSORS.values():
        set_target(module := module_with("{}"), target)
        assert target_of(parse(str(module))) == target


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ("{colour = 1}", "no field 'colour'"),
        ("{registers = 0}", "registers must be like 16"),
        ('{cache_bytes = ["large"]}', "cache_bytes must be like"),
        ("{cache_bytes = [1, 2]}", "bandwidths and latencies must be"),
        ("{vector_bits = 100}", "vector-bits must be 128, 256 or 512"),
        ('{instructions = ["magic"]}', "instructions must be among"),
    ],
)
def test_a_bad_description_is_refused(fields, cause):
    with pytest.raises(fusec.FusecError, match=f"<string>:1:.*{cause}"):
        module_with(fields)


def test_an_unknown_processor_is_refused(monkeypatch):
    monkeypatch.setattr(description, "_chosen", [])
    monkeypatch.setenv("FUSEC_PROCESSOR", "z80")
    with pytest.raises(fusec.FusecError, match="FUSEC_PROCESSOR must be one of sse, "):
        description.default_cpu()


def test_times_follow_the_rates_of_the_description():
    costs = cost_model(replace(ZEN3, gigahertz=2.0))
    assert (costs.compute(1600), costs.compute(1600, bits=64)) == (50, 100)
    assert (costs.transfer(640, L1), costs.transfer(640, MEMORY)) == (5, 40)
    assert costs.compute(costs.balance(MEMORY)) == costs.transfer(4, MEMORY)
