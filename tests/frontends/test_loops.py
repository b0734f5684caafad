"""Python's loops and branches become the IR's, and do what the plain function does."""

import copy
import functools
import itertools
import math
import sys
import time
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from support import record

import fusec
from fusec.api import jit

RANDOM = np.random.default_rng(0)
X, Y, M = RANDOM.random(40), RANDOM.random(40), RANDOM.random((30, 20))
CODES = RANDOM.integers(0, 4, 30)
Result = namedtuple("Result", "x steps")
STAGED = {}


@dataclass
class Particle:
    time: float
    position: np.ndarray
    history: list


def assert_alike(got, wanted):
    """Checks the types exactly, and the values up to the order of an array's sum."""
    assert type(got) is type(wanted)
    if isinstance(wanted, dict | Particle):
        got, wanted = ([*getattr(x, "__dict__", x).items()] for x in (got, wanted))
    if isinstance(wanted, tuple | list):
        for pair in zip(got, wanted, strict=True):
            assert_alike(*pair)
    elif np.asarray(wanted).dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, rtol=1e-12, atol=1e-14, strict=True)
    else:
        np.testing.assert_array_equal(got, wanted, strict=True)


def check(jitted, *arguments):
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    got, wanted = jitted(*ours), jitted.traced_function(*theirs)
    assert_alike((got, ours), (wanted, theirs))
    assert [got is x for x in ours] == [wanted is x for x in theirs]


def staged(*calls):
    """Registers a function whose graph must have control flow, with the arguments of each call."""
    return lambda function: STAGED.setdefault(function.__name__, (function, calls))[0]


@staged((X, 100), (X, 101), (X, 0))
def swapped_buffers(u, steps):
    v = u.copy()
    for _ in range(steps):
        v[1:-1] = u[1:-1] + 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])
        u, v = v, u
    u[0] = -1
    return u


@staged((X, 30), (X, 39), (X, 0))
def shrinking_arrays(x, steps):
    prices, values = x + 1, x * 2
    for _ in range(steps):
        prices = prices[:-1] * 1.5
        values = np.maximum(values[1:] + values[:-1], prices)
    return values


@staged((M, CODES * 17 - 25), (M[:, :1], CODES))
def rolled_by_data(grid, shifts):
    for n, shift in enumerate(shifts):
        grid = np.roll(grid, (shift, n), axis=(0, 1)) + np.roll(grid, -shift) / 2
    return grid


@staged((CODES, 29), (CODES, 1))
def path_that_is_walked_backwards(codes, at):
    path, sums = [(at, 0)], []
    while at > 0:
        sums.append(codes[:3] + at)
        at -= 1 + int(codes[at])
        path.append((at, len(path)))
    sums.reverse()
    return np.array(path[::-1]), path[1:], path[-3::2], sums


@staged(*((X, steps, last) for steps, last in ((500, 64), (500, 65), (192, 900), (30, 1))))
def history_that_outgrows_its_room(x, steps, last):
    history, odd = [], []
    for step in range(1, steps + 1):
        history.append(x[:2] * step)
        if step % 2:
            odd.append(x[step % 40])
        if step == last:
            break
    else:
        step = -step
    while (last := last - 1) > 0:
        odd.append(x[0] + last)
    return np.array(history), odd, step


@staged((M > 0.3, 1, 1), (M > 2, 0, 0))
def flood_fill_with_a_stack(is_open, i, j):
    order, stack = [], [(i, j)]
    while stack:
        i, j = stack.pop()
        order.append((i / 2, len(stack)))
        for p, q in (i + 1, j), (i, j + 1):
            if p < len(is_open) and q < is_open.shape[1] and is_open[p, q]:
                is_open[p, q] = False
                stack.append((p, q))
    return np.array(order), stack


@staged((M, 30), (M, 21), (M, 0))
def lists_whose_lengths_follow_the_counter(m, steps):
    pairs, some = [-1.0], []
    for n in range(steps):
        pairs += [m[n, 0] + len(pairs), pairs[-1]]
        some.append(m[n, 1])
        if n % 3 == 0:
            some.append(some.pop() + len(some))
            some.append(m[n, 2])
    return pairs, some, np.array([row.max() for row in m]) + m[:, 0]


@staged((X, Y, 30), (X, Y, 31), (X, Y, 32))
def three_buffers_in_nested_loops(old, now, steps):
    new = np.zeros_like(now)
    for _ in range(steps):
        for _ in range(steps):
            new[1:-1] = 0.5 * now[2:] + 0.25 * old[:-2]
            old, now, new = now, new, old
    return now + old


@staged((X.astype(np.float32),), (CODES.astype(np.uint8),))
def a_python_zero_that_takes_the_terms_type(x):
    total = 0
    for i in range(len(x)):
        total = total * 0.5 + x[i] if x.dtype.kind == "f" else total + x[i]
    return total


@staged((X,), (-X,))
def a_type_that_depends_on_the_data(x):
    best, at = 0, None
    for i, each in enumerate(x):
        if each > best:
            best, at = each, i
    return best, at, best * 2, at is None


@staged((X, 0.9), (X, 2.0))
def early_return(x, limit):
    for i in range(len(x)):
        if x[i] > limit:
            return {"at": i, "rest": [x[i] * 2, Result(x * i, i)]}
    return None


@staged((M, 0.97), (M, 2.0))
def break_continue_and_else(a, limit):
    count = 0
    for i in range(a.shape[0]):
        if i % 3 == 1:
            continue
        for j in reversed(range(min(i, a.shape[1]))):
            if a[i, j] > limit:
                break
            count += j
        else:
            a[i] = 0
            continue
        if count > 200:
            break
    return count, i


@staged((X,))
def insertion_sort(a):
    for i in range(1, len(a)):
        key, j = a[i], i - 1
        while j >= 0 and a[j] > key:
            a[j + 1] = a[j]
            j -= 1
        a[j + 1] = key


def _collatz_steps(n):
    steps = 0
    while n != 1:
        n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
    return steps


@staged((300,))
def a_loop_in_a_helper(n):
    return max(_collatz_steps(i) for i in range(1, n))


@staged((M.T @ M / 30 + 9 * np.eye(20), X[:20]))
def variables_that_start_as_one_array(a, b):
    x, r = np.zeros_like(b), b
    p = r
    for step in range(100):
        size = r @ r
        if math.sqrt(size) < 0.1 or step == 5:
            break
        rate = size / (p @ a @ p)
        x += rate * p
        r = r - rate * (a @ p)
        p = r + r @ r / size * p
    return x, step


@staged((X,), (X / 100,))
def a_write_through_a_variable_that_may_be_an_argument(x):
    y = x * 2 if x.sum() > 3 else x
    y += 1
    assert y[0] >= 0, f"{y[0]} is negative"
    return y


@staged((Particle(0.0, X, [1.0]), 40))
def attributes_and_a_list_from_outside(particle, steps):
    for _ in range(steps):
        particle.time += 0.1
        particle.position = particle.position * 0.9 + particle.time
        particle.history.append(particle.position[0])
    return len(particle.history)


@staged((X,))
def a_closures_variable(x):
    total = 0.0

    def add(term):
        nonlocal total
        total += term

    for each in x:
        if each > 0.5:
            add(each)
    return total


@staged((M,))
def a_number_that_becomes_an_array(a):
    total = 0
    for row in a:
        total = total + row
    return total


@staged((CODES, CODES[::-1][:25]))
def edit_distance(a, b):
    table = np.add.outer(np.arange(len(a) + 1), np.arange(len(b) + 1)).astype(np.int32)
    for i, j in itertools.product(range(1, len(a) + 1), range(1, len(b) + 1)):
        cost = 0 if a[i - 1] == b[j - 1] else 1
        table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, table[i - 1, j - 1] + cost)
    return table


@staged((X,))
def indices_that_wrap_and_slices_that_are_clamped(x):
    y, n = np.empty_like(x), len(x)
    for i in range(n):
        y[i] = x[i - 1] + x[(i + 1) % n] + x[i - 2 : i + 3].sum() + x[i + 2 :: -3].sum()
    return y


@staged((X, CODES * 9), (X, CODES * 9 - 5))
def bounds_from_data(x, starts):
    y = np.zeros(len(starts))
    for i, start in enumerate(starts):
        y[i] = x[start : start + 4].sum()
        for j in range(start, starts[i - 1]):
            y[i] += x[j]
    return y


@staged((100,))
def a_step_that_is_a_counter(n):
    is_prime = np.ones(n, bool)
    for i in range(2, n):
        if is_prime[i]:
            for j in range(i * i, n, i):
                is_prime[j] = False
    return is_prime


@staged((X,))
def a_while_inside_a_with(a):
    x = a.copy()
    with np.errstate(all="ignore"):
        while (error := float(np.abs(x * x - a).max())) > 1e-9:
            x = 0.5 * (x + a / x)
    return x, error < 1e-9


@staged((X, 50))
def lists_that_grow(u, steps):
    totals, times, snapshots = [0.0], [], []
    for i in range(steps):
        u = u * 0.9 + 0.1
        totals.append(totals[-1] + u.sum())
        times.append((i, i * 0.5))
        if i % 10 == 0:
            snapshots.append(u)
    return totals, times, snapshots, np.array(totals), np.stack(snapshots, 1), max(totals)


@staged((M,))
def comprehensions_and_generators(a):
    kept = [a[i, 0] * 2 for i in range(len(a)) if a[i, 1] > 0.5]
    return np.array(kept), [sum(a[i, k] for k in range(i % 20)) for i in range(len(a))], sum(a)


@staged((X,))
def comprehensions_of_constants(x):
    return [0 for _ in x], [None for _ in range(len(x))], {k % 2 for k in range(30)}


@staged((X, 30))
def a_list_that_starts_with_an_argument(x, steps):
    path = []
    for _ in range(steps):
        path.append(x)
        x = x * 0.5
    return path


@staged((CODES,))
def constants_that_a_counter_and_data_index(codes):
    noise, total = np.random.default_rng(1).normal(size=(40, 4)), 0.0
    for i, code in enumerate(codes):
        total = total * 0.5 + noise[i][code]
    return total


@staged((M, X[:20]), (M, -X[:20]))
def arms_that_broadcast_differently(a, x):
    return a + (x * a if x[0] > 0 else a[:, :1])


@staged((CODES,))
def a_least_integer_from_infinity(codes):
    least = math.inf
    for code in codes:
        least = min(least, code)
    return least


@staged((CODES,))
def the_greatest_integer_as_a_bound(codes):
    least = sys.maxsize
    for i in range(sys.maxsize):
        least = min(least, int(codes[i]))
        if i == 20:
            return least + 1


@staged((M[:20], CODES))
def arrays_whose_shapes_follow_the_counter(a, codes):
    moves = (1, 0, -1, 0)
    for k in range(1, len(a)):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        a[[k, pivot]] = a[[pivot, k]]
        a[k:, k:] = (np.eye(len(a) - k) - np.outer(a[k:, k], a[k, k:]) / 9) @ a[k:, k:].T.copy()
        a[0, k::k] += moves[codes[k]] + round(a[k, 0] * 3) + np.arange(k, 0, -2).sum()
        a[0, 0] += np.delete(a[0], k)[3] + np.roll(a[1, :k], 1)[0] + a[:k, :k].ravel()[k - 1]
        a[0] /= 7


@staged((X, Y))
def pythons_own_arithmetic(x, y):
    state, total = 1, 0.0
    for a, b in zip(x, y, strict=True):
        state = (state * 1103515245 + 12345) % 2**31
        total += state / 2**31 + math.floor(a * 9) ** 2 - round(float(b) * 9) + (-state >> 20) // 7
        total += math.hypot(a, b) + abs(3 - int(b * 9)) + (state & 3 in (1, 2))
    return state, total


@pytest.mark.parametrize("name", STAGED)
def test_the_graph_has_control_flow_and_gives_the_plain_result(name):
    function, calls = STAGED[name]
    jitted = fusec.jit(function, strict=True)
    assert "scf." in jitted.ir(*copy.deepcopy(calls[0]))
    for arguments in calls:
        check(jitted, *arguments)


@pytest.mark.parametrize("name", ["insertion_sort", "break_continue_and_else", "lists_that_grow"])
def test_the_numba_target_runs_them_too(name):
    function, calls = STAGED[name]
    check(fusec.jit(function, strict=True, target="numba"), *calls[0])


@pytest.mark.parametrize("name", ["swapped_buffers", "early_return", "a_while_inside_a_with"])
def test_a_gpu_runs_them_too(name, gpu):
    function, calls = STAGED[name]
    check(fusec.jit(function, strict=True, target="cuda"), *calls[0])


def test_a_new_count_or_size_traces_nothing(monkeypatch):
    traces, jitted = record(monkeypatch, jit, "trace_call"), fusec.jit(swapped_buffers, strict=True)
    for size, steps in (200, 1000), (200, 1001), (333, 17), (200, 5):
        check(jitted, RANDOM.random(size), steps)
    assert len(traces) == 1
    assert jitted.ir(X, 1000) == jitted.ir(X, 10**9)


def test_a_list_holds_the_callers_own_arrays():
    assert fusec.jit(a_list_that_starts_with_an_argument, strict=True)(X, 30)[0] is X
    views = fusec.jit(lambda x: [x[:] for _ in range(len(x))])(X)
    assert all(np.shares_memory(view, X) for view in views)


def test_a_lists_last_array_is_the_result_that_was_appended():
    def f(x):
        path = []
        for _ in range(30):
            path.append(x := x * 0.5)
        return x, path

    last, path = fusec.jit(f, strict=True)(X)
    assert last is path[-1] and len(path) == 30


def test_an_array_that_is_appended_twice_is_one_array():
    def f(x):
        path = []
        for _ in range(30):
            path += [x := x * 0.5, x]
        return path

    path = fusec.jit(f)(X)
    assert path[10] is path[11]


def test_a_masked_array_in_a_loop_is_left_to_numpy():
    check(fusec.jit(lambda x: sum(x[i] for i in range(len(x)))), np.ma.array(X))
    check(fusec.jit(a_python_zero_that_takes_the_terms_type), np.ma.array(X))


def test_an_arm_that_is_not_taken_fills_no_cache():
    calls = []
    cached = functools.cache(lambda k: calls.append(k) or k)
    check(fusec.jit(lambda x: x * cached(2) if x[0] > 2 else x * 1), X)
    assert not calls


def test_no_source_file_is_needed():
    scope = {}
    exec("def f(x):\n while x.sum() > 1: x = x / 2\n return x", scope)
    check(fusec.jit(scope["f"], strict=True), X)


def test_short_loops_and_those_over_objects_unroll():
    def f(x, weights):
        for k in range(3):
            x = x * k + 1
        for k in range(len(weights)):
            x = x + weights[k]
        return x

    jitted, weights = fusec.jit(f, strict=True), [X * k for k in range(20)]
    check(jitted, X, weights)
    short, picking = jitted.explain(X, weights).loops
    assert "scf." not in jitted.ir(X, weights)
    assert short.endswith("it is short") and picking.endswith("its counter is needed as a number")


def one_array_many_times(x):
    history = []
    for _ in range(20):
        history.append(x)
        x += 1
    return np.array(history)


def a_list_that_grows_as_it_is_read(x):
    queue = [0]
    for node in queue:
        if node < 30 and x[node] > 0.01:
            queue.append(node + 1)
    return queue


def bools_as_indices(x):
    tally = np.zeros(2)
    for i in range(len(x)):
        tally[x[i] > 0.5] += 1
        tally[i > 5] += 1
    return tally


def one_of_two_objects(x):
    first, second = Particle(0.0, x, []), Particle(1.0, x, [])
    chosen = first if x[0] > 0.5 else second
    chosen.time += 1
    return first, second


def lists_that_are_swapped(x):
    old, new = [0.0, 0.0], [1.0, 1.0]
    for each in x:
        new[0], new[1] = old[1] + each, old[0]
        old, new = new, old
    return old, new


def a_call_that_stores_one_of_two_types(x):
    particle, name = Particle(0.0, x, []), "time"
    setattr(particle, name, x[1] if x[0] > 0.5 else 7)
    return particle


def a_view_that_moves(x):
    rest = x
    for _ in range(20):
        rest = rest[1:]
        rest += 1
    return rest


def an_iterator_that_a_branch_advances(x):
    numbers = iter([1, 2, 3])
    if x[0] > 0.5:
        next(numbers)
    return x * next(numbers)


def a_reshape_that_may_copy(x):
    a = x.reshape(5, 8) * 1
    a = a.T.copy().T if x[0] > 0.5 else a
    a.ravel()[0] = 7
    return a


def an_integer_that_outgrows_64_bits(x):
    product = 1
    for i in range(len(x)):
        product *= i + 2
    return str(product)


def a_dict_that_grows(x):
    counts = {}
    for each in x:
        counts[int(each * 3)] = counts.get(int(each * 3), 0) + 1
    return counts


def an_error_that_is_handled(x):
    total = 0.0
    for i in range(50):
        try:
            total += x[i]
        except IndexError:
            total -= 1
    return total


@pytest.mark.parametrize(
    "function",
    [
        *(one_array_many_times, a_view_that_moves, an_iterator_that_a_branch_advances),
        *(a_reshape_that_may_copy, an_integer_that_outgrows_64_bits, a_dict_that_grows),
        *(a_call_that_stores_one_of_two_types, one_of_two_objects, lists_that_are_swapped),
        *(an_error_that_is_handled, a_list_that_grows_as_it_is_read, bools_as_indices),
    ],
)
def test_what_only_python_can_do_is_left_to_it(function):
    jitted = fusec.jit(function)
    for x in X, 1 - X:
        check(jitted, x)


@pytest.mark.parametrize(
    "line",
    ["x[i + 5] = i", "x[where[i]] = i", "x[i] = 1 // (20 - i)", "x[i] = math.sqrt(20 - i)"],
)
def test_an_error_in_a_loop_is_the_plain_functions_after_its_stores(line):
    scope = {"math": math}
    exec(f"def f(x, where):\n for i in range(len(x)): {line}", scope)
    outcomes = []
    for function in scope["f"], fusec.jit(scope["f"], strict=True):
        with pytest.raises((IndexError, ZeroDivisionError, ValueError)) as caught:
            function(x := X.copy(), np.arange(40) * 2)
        outcomes.append((caught.type, str(caught.value), x.tolist()))
    assert outcomes[0] == outcomes[1]


def test_strict_tells_of_a_call_that_the_plain_function_had_to_make():
    def f(n):
        product = 1
        for i in range(n):
            product *= i + 2
        return product

    assert (jitted := fusec.jit(f))(40) == f(40) and "outgrown" in jitted.explain(40).breaks[0]
    with pytest.raises(fusec.FusecError, match="outgrown 62 bits, so the call ran unjitted"):
        fusec.jit(f, strict=True)(40)


def test_the_loops_of_a_function_with_a_graph_break_are_compiled(monkeypatch):
    def f(u, steps):
        time.time()
        for repeat in [1, 2]:
            for i in range(steps):  # noqa: B007
                u[1:-1] += 0.01 * repeat * (u[2:] - u[:-2])
                if u[3] > 100:
                    return None
        return u.sum(), i

    jitted = fusec.jit(f)
    check(jitted, X, 100)
    traces = record(monkeypatch, jit, "trace_call")
    check(jitted, X, 301)
    check(jitted, X + 100, 300)
    assert not traces
    report = jitted.explain(u := X.copy(), 100)
    assert "time.time" in report.breaks[0] and report.loops and (u == X).all()


def test_a_loop_with_a_graph_break_in_it_goes_on_in_python():
    def f(u, steps):
        for i in range(steps):
            u[i % 7] += i
            if i % 10 == 0:
                time.time()
            if i == 70:
                break
        return i

    check(fusec.jit(f), X, 100)


def test_an_error_in_a_loop_that_was_handed_over_follows_its_stores():
    def f(x):
        time.time()
        for i in range(50):
            x[i] = i

    with pytest.raises(IndexError, match="index 40 is out of bounds"):
        fusec.jit(f)(x := X.copy())
    assert (x == np.arange(40)).all()


def test_a_small_loop_that_appends_and_may_leave_runs_in_one_kernel():
    def halvings(x):
        history = []
        while x > 1e-30:
            history.append(x := x / 2)
        return history

    check(jitted := fusec.jit(halvings, strict=True), np.float64(3))
    assert "runs in one kernel" in str(jitted.explain(np.float64(3)))
