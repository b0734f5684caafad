"""Loops of small steps that run in one kernel, against the plain functions."""

import numpy as np
import pytest
from support import assert_close, assert_same, check_exact

import fusec
from fusec import FusecError
from fusec.targets.cpu import engine
from fusec.targets.cpu.schedule.outlining import runs

RANDOM = np.random.default_rng(0)


def fates(function, *arguments):
    """Returns what `explain` says of the loops that reach the CPU's schedule."""
    said = fusec.jit(function, strict=True).explain(*arguments).loops
    return [x.split(" ", 5)[5] for x in said if "in one kernel" in x or "by the host" in x]


def check_outlined(function, *arguments):
    check_exact(function, *arguments)
    assert (found := fates(function, *arguments))
    assert all(each.startswith("runs in one kernel") for each in found), found


def common_length(a, b):
    last, row = np.zeros(len(b) + 1, np.int32), np.zeros(len(b) + 1, np.int32)
    for x in a:
        for j in range(len(b)):
            row[j + 1] = last[j] + 1 if x == b[j] else max(last[j + 1], row[j])
        last, row = row, last
    return last, row


def insertion_sort(x):
    a = x.copy()
    for i in range(1, len(a)):
        j = i
        while j > 0 and a[j - 1] > a[j]:
            a[j - 1], a[j] = a[j], a[j - 1]
            j -= 1
    return a


def divisors(a, b):
    found = np.zeros_like(a)
    for i in range(len(a)):
        x, y = a[i], b[i]
        while y != 0:
            x, y = y, x % y
        found[i] = x
    return found


def three_levels(x, steps):
    old, now = x.copy(), x * 2
    for _ in range(len(steps)):
        old, now = now, (np.roll(now, 1) - old) % 7
    return old, now


def best_so_far(x, moves):
    best = x.copy()
    x = x.copy()
    for move in moves:
        x = np.roll(x, 1) + move
        if x[0] > best[0]:
            best = x
    return best, x


def mirrored_prefixes(x):
    a = x.copy()
    for i in range(len(a)):
        a[:i] = (a[:i][::-1] + a[i]) % 11
    return a


def mirrored_segments(x, starts):
    a = x.copy()
    for k in range(len(starts) - 1):
        part = a[starts[k] : starts[k + 1] + 2]
        part[:] = part[::-1] - part.sum()
    return a


def integers(*shape, low=-9, high=9):
    return RANDOM.integers(low, high, shape)


CASES = {
    "swapped rows": (common_length, integers(31, low=0, high=3), integers(45, low=0, high=3)),
    "positions from data": (insertion_sort, RANDOM.random(50)),
    "remainders of any sign": (divisors, integers(60, low=-999, high=999), integers(60)),
    "rotated buffers": (three_levels, integers(37), np.zeros(20)),
    "buffers that a branch picks": (best_so_far, integers(21), integers(40)),
    "a temporary that grows": (mirrored_prefixes, integers(70)),
    "a temporary sized by data": (mirrored_segments, integers(60), np.sort(integers(20, low=0))),
}


@pytest.mark.parametrize("name", CASES)
def test_a_loop_of_small_steps_gives_the_same_bits_in_one_kernel(name):
    check_outlined(*CASES[name])


def test_a_while_loop_goes_on_where_its_positions_turn_negative():
    def drag(x, ends):
        a, j = x.copy(), ends[0]
        while j > ends[1]:
            a[j + 1] = a[j] * 2 - a[j - 2] if a[j] > 0 else a[j - 1]
            j -= 1
        return a

    x = integers(30)
    for ends in (28, 5), (28, -29), (1, -9), (-3, -20), (4, 4):
        check_exact(drag, x, np.array(ends))
    for ends in (29, 5), (5, -32):
        with pytest.raises(IndexError):
            fusec.jit(drag)(x, np.array(ends))


def test_new_sizes_and_counts_compile_nothing():
    jitted = fusec.jit(three_levels, strict=True)
    jitted(integers(37), np.zeros(20))
    compiled = engine.compiled_count
    for length, count in (50, 21), (19, 22), (45, 5000):  # Steps are small on every processor.
        arguments = integers(length), np.zeros(count)
        assert_same(jitted(*arguments), three_levels(*arguments))
    assert engine.compiled_count == compiled


def test_small_products_are_generated_code():
    def steer(turns, drift):
        state = np.eye(len(drift))
        for turn in turns:
            state = turn @ state @ turn.T + np.outer(state @ drift, drift) / np.dot(drift, drift)
            state /= np.abs(state).max()
        return state

    def substitute(lower, b):
        x = np.zeros_like(b)
        for i in range(len(b)):
            x[i] = (b[i] - lower[:i, i] @ x[:i]) / lower[i, i]
        return x

    triangle = RANDOM.random((90, 90)) + 90 * np.eye(90)
    for function, *arguments in (
        (steer, RANDOM.random((30, 4, 4)), RANDOM.random(4)),
        (substitute, triangle, RANDOM.random(90)),
        (substitute, triangle, RANDOM.random((90, 19))),
    ):
        assert_close(fusec.jit(function, strict=True)(*arguments), function(*arguments), 1e-13)
        assert fates(function, *arguments) == ["runs in one kernel"]


def follow(start, marks, links):
    at = start[0]
    for step in range(len(marks)):
        at = links[at]
        marks[step] = at
    return at


def test_a_negative_position_wraps_and_one_out_of_range_is_an_error():
    links, start = np.array([3, -1, -5, -4, 2]), np.array([0])
    check_outlined(follow, start, np.zeros(30, int), links)
    compiled = fusec.compile(fusec.jit(follow).ir(start, np.zeros(30, int), links))
    for wrong in 5, -6, 2**63 - 1, -(2**63):
        links[2], marks = wrong, np.zeros(30, int)
        with pytest.raises(IndexError, match=r":\d+:5: an index is out of bounds"):
            compiled(start, marks, links)
        assert not marks.any()


WINDOWS = """
!x = tensor<40xf32>
func.func @main(%x: !x, %starts: tensor<20xi64>) -> tensor<f32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %count = arith.constant 20 : index
  %zero = graph.fill {value = 0.0} : tensor<f32>
  %total = scf.for %i = %c0 to %count step %c1 iter_args(%so_far = %zero) -> (tensor<f32>) {
    graph.bind %i {size = _i}
    %one = graph.slice %starts {start = [_i], size = [1]}
    %start = graph.reshape %one : tensor<i64>
    %n = graph.item %start : i64
    graph.bind %n {size = _n}
    %part = graph.slice %x {start = [START], size = [3]}
    %sum = graph.sum %part
    %more = graph.add %so_far, %sum
    scf.yield %more : tensor<f32>
  }
  func.return %total : tensor<f32>
}"""


@pytest.mark.parametrize("step", [1, 4])
def test_a_size_from_data_is_checked_in_the_kernel_even_if_it_overflows(step):
    function = fusec.compile(WINDOWS.replace("START", f"{step}*_n"))
    x, starts = np.arange(40, dtype="f4"), np.arange(20) % 9
    assert function(x, starts) == sum(x[step * n : step * n + 3].sum() for n in starts)
    for wrong, line in (-1, 13), (38, 14), (2**62, 14), (2**63 - 1, 14):
        starts[7] = wrong
        shown = f"_n = {wrong}" if step == 1 or wrong < 2**62 else "too large"
        with pytest.raises(FusecError, match=f":{line}:5.*{shown}"):
            function(x, starts)


def stopping_times(starts):
    times = np.zeros_like(starts)
    for i in range(len(starts)):
        n = starts[i]
        while n > 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            times[i] += 1
    return times


def escape_times(xs, ys):
    times = np.full((len(ys), len(xs)), -1, np.int8)
    for i in range(len(ys)):
        for j in range(len(xs)):
            x, y = xs[j], ys[i]
            for k in range(40):
                x, y = x * x - y * y + xs[j], 2 * x * y + ys[i]
                if x * x + y * y > 4:
                    times[i, j] = k
                    break
    return times


def halvings(x, limits):
    left, counts = np.zeros((len(x), 2)), np.zeros(len(x), np.int16)
    for i in range(len(x)):
        value = x[i]
        if value < 0:
            continue
        while value > 1:
            for limit in limits:
                while value > limit:
                    value /= 2
                    counts[i] += 1
            value = np.sqrt(value) - 0.5
        left[i, 1] = value
    return left, counts


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (stopping_times, lambda n: [np.arange(n)]),
        (escape_times, lambda n: [np.linspace(-2, 1, n, dtype="f4"), np.linspace(-1, 1, 21)]),
        (halvings, lambda n: [RANDOM.normal(0, 900, n), np.linspace(90, 9, 20)]),
    ],
)
def test_threads_and_lanes_share_independent_steps_that_hold_a_while(function, arguments):
    jitted = fusec.jit(function, strict=True)
    for length in 333, 32, 17:
        given = arguments(length)
        assert_same(jitted(*given), function(*given))
    found = fates(function, *arguments(333))
    assert "whose threads share it" in found[0]
    assert sum(each.endswith("a step in each lane") for each in found) == 1


def test_only_the_lanes_that_reach_a_check_can_fail_it():
    def digits(x):
        found = np.zeros(len(x), np.int64)
        for i in range(len(x)):
            value = x[i]
            while value > 10:
                value /= 10
                found[i] += int(value) & 1
        return found

    x = RANDOM.random(45) * 1e6
    x[3], x[20] = np.nan, -np.inf
    check_exact(digits, x)
    assert fates(digits, x)[0].endswith("a step in each lane")
    x[44] = np.inf
    with pytest.raises(OverflowError):
        fusec.jit(digits)(x)


def test_steps_that_would_gather_take_no_lanes():
    def places(table, keys):
        found = np.zeros(len(keys), np.int64)
        for i in range(len(keys)):
            at = 0
            while table[at] < keys[i]:
                at += 1
            found[i] = at
        return found

    check_exact(places, *(arguments := (np.linspace(0, 1, 30), RANDOM.random(50))))
    assert "whose threads share it, a step at a time" in fates(places, *arguments)[0]


def relax(x, steps):
    for _ in range(len(steps)):
        scale = x.max()
        while scale > 1.5:
            scale /= 2
        x = np.sqrt(x) * scale
    return x


def test_large_steps_stay_on_the_host_but_their_small_loops_do_not():
    arguments = RANDOM.random(200_000) * 100, np.zeros(20)
    check_exact(relax, *arguments)
    assert fates(relax, *arguments) == [
        "is run by the host, as its steps are large enough for the threads to share",
        "runs in one kernel",
    ]
    assert fates(relax, arguments[0][:100], arguments[1]) == ["runs in one kernel"] * 2


def test_a_large_step_in_a_branch_of_a_long_loop_joins_its_kernel():
    def watch(counts, events):
        counts, peak = counts.copy(), 0
        for t in range(len(events)):
            counts[events[t]] += 1
            if t % 1000 == 0:
                peak += (counts * counts).max()
        return counts, peak

    counts, events = integers(100_000), integers(5000)
    check_outlined(watch, counts, events)
    assert fates(watch, counts, events[:100])[0].startswith("is run by the host")


def test_a_loop_with_too_much_code_is_cut_into_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(runs, "MOST_CODE", 40)
    function, *arguments = CASES["buffers that a branch picks"]
    check_exact(function, *arguments)
    assert fates(function, *arguments) == [
        "is run by the host, as it has too much code for one kernel"
    ]


def test_a_profile_has_one_call_for_all_the_steps():
    def decay(x, steps):
        for _ in range(len(steps)):
            x = np.sqrt(x)
            x = x - x.min()
        return x

    def operations(count):
        with fusec.profile() as recorded:
            jitted(np.ones(50), np.zeros(count))
        (row,) = (row for row in recorded.kernels if "graph.sqrt" in row.ops)
        assert (row.calls, row.within) == (1, []) and "graph.min" in row.ops
        return row.operations

    jitted = fusec.jit(decay, strict=True)
    assert operations(300) == 3 * operations(100) > 0
