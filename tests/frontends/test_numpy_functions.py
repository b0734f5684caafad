"""Each NumPy function that can be traced, against NumPy."""

import math

import numpy as np
import pytest
from support import assert_close, check_close, check_exact

import fusec
from fusec import nn

EXACT = """
np.where(a > 0, a, 0.5), np.select([a > 1, a < 0], [a, b], 7), np.clip(a, b, 1), a.clip(max=0.5)
np.round(a, 2), np.round(a), np.nan_to_num(a / np.floor(b)), np.copysign(a, b), np.signbit(a)
np.fmax(a, np.sqrt(b)), np.fmin(np.sqrt(a), b), np.heaviside(a, b), np.reciprocal(a), *divmod(a, b)
np.logical_xor(a > 0, b > 0), (a > 0) + (b > 0), np.isclose(a, b, atol=0.5), np.isposinf(a / 0)
np.stack([a, b], 1), np.hstack([a, b]), np.vstack([a, b[0]]), np.dstack([a, b]), np.column_stack([a[0], b[0]])
np.concatenate([a, b], None), np.append(a, b, 0), np.array([a[0], b[1]]), np.array([a[0, 0], 1.0])
*np.split(a, 3, 1), *np.array_split(a, 4, 1), *np.hsplit(a, [1, 4]), *np.unstack(a[:2])
np.moveaxis(a[None], 0, -1), np.expand_dims(a, (0, 2)), np.squeeze(a[:1]), a.swapaxes(0, 1), a.mT
np.flip(a), np.fliplr(a), np.flipud(a), np.rot90(a), a.T.ravel(), a.flatten(), a.reshape(6, 5, order="F")
np.roll(a, 8), np.roll(a, (1, -2), (0, 1)), np.repeat(a, 3), np.tile(a, (2, 1, 2)), np.atleast_3d(a)
np.pad(a, (1, 2), constant_values=3), np.pad(a, 1, constant_values=(1, 2)), np.pad(a, 9, "reflect")
np.tril(a), np.triu(a, 1), a.diagonal(1), np.diff(a), np.diff(a, 2, 0), np.outer(a[0], b[1])
a[i], a[:, i], a[i, i], a[i[:, None], i], a[None, 1, i], a[[0, -1]], a[..., [True, False] * 3]
a[None][0, :, i], a[None][:, i, None, i], a[i[0]], np.take(a, i), np.take_along_axis(a, (a > 0) * 2, 1)
a[4:1:-1, -100:100], a[3:1], a[-1, -1], a[..., None, 0], np.eye(5, dtype="f4")[i], np.arange(len(a)) + i[0]
np.zeros_like(a), np.ones(a.shape), np.full((2, 6), b[0]), np.linspace(0, 1, a.shape[1]) + a
*np.meshgrid(a[0], b[:, 0]), *np.broadcast_arrays(a[0], b), np.subtract.outer(a[0], b[0])
a.max(0), np.amin(a, (0, 1), keepdims=True), a.argmax(0), np.argmin(a), np.ptp(a, 1), a.max(initial=9)
(a > 0).any(0), np.all(a, 1), np.count_nonzero(a > 0, 0), (a > 0).sum(), np.cumsum(i), np.maximum.reduce(a)
np.maximum.accumulate(a), np.minimum.accumulate(a, 1), np.diag(a[0]), np.diag(a), np.max([a, b], axis=0), np.min(*[[a, b]])
np.maximum.accumulate(a > 0), np.minimum.accumulate(a > -1, 1), np.cumsum(a > 1, 1, bool), np.cumprod(a > -1, 0, bool)
np.lib.stride_tricks.sliding_window_view(a, (2, 3)), a[range(4), i], np.array([1, 2, 3, 4, 5])[i], (a > 0) ** 2
np.nanmax(np.sqrt(a), 0), np.nanmin(np.sqrt(a)), i @ i, i**2, 2**i, -i // 2, np.polyval([2, 0, 1], a)
np.kron(a[:2, :3], b), np.kron(i, a[:2]), np.block([[a, b], [b[0], a[1]]]), np.c_[a, b[:, 0]], np.r_[i, 0, len(a)]
np.insert(a, 1, b[:, 0], 1), np.insert(i, -1, [7, 8]), np.delete(a, 2, 1), np.delete(a, [0, 7]), np.repeat(i, [1, 0, 2, 1])
np.diag(i, -2), np.diag(a, 1), np.triu(i), np.take(a, i - 40, mode="wrap"), np.take(i, i - 1, mode="clip"), a.imag
np.asfortranarray(a), np.isin(i, [0, 4]), np.allclose(a, b), np.array_equal(a, a + 0), *np.unravel_index(a.argmax(), a.shape)
np.linspace(a.min(), a.max(), 7), np.piecewise(a, [a < 0, a > 1], [np.abs, 5, lambda t: t + 1]), a.clip(0, 1, dtype="f8")
np.nanargmax(np.sqrt(a + 1), 1), np.nanargmin(i), np.digitize(a, -np.cumsum(i)), np.searchsorted(i, a, sorter=[1, 0, 3, 2])
np.take(a, a > 0), np.take(a[:0], i + 9, 1), a[(i - 5).astype("u8")], np.pad(a, [[1], [2]]), np.concatenate([a, 1.0], None), np.full(2, a[0, 0] * 0 + 3, "i1")
np.piecewise(a, np.stack([a < 0, a > 9]), [1, lambda t: t - t.max()]), np.divmod(a, b, out=(None, a * 1))[1], np.sum(a[0, 0], 0)
np.mgrid[1 : len(a), :3], np.mgrid[2:5], *np.ogrid[0:2, 3:1], np.mgrid[0:1:5j, :4:2], *np.ogrid[:1:0.3, :2], np.ndarray(a.shape, "i1") * 0
"""
CLOSE = """
np.cov(a[:, :4], fweights=i), np.cov(a[:, :4], b[:, :4], aweights=i, fweights=i + 1), np.cov(a, rowvar=False, bias=True)
np.average(a[None] * b[:, None], (2, 0), abs(b.T)), *np.average(a, 0, returned=True), a.cumsum(0, out=np.zeros((5, 6), int))
a.sum(), a.prod(0), a.mean((0, 1)), a.var(1, ddof=1), np.std(a, 0), i.mean(), np.sum(a, where=b > 0)
np.cumsum(a), a.cumsum(0), np.cumprod(a, 1), np.average(a, 1, abs(b[0])), np.trace(a)
np.nanstd(np.sqrt(a)), a.mean(1, where=b > -1), np.sum([a.max(), b.max()]), np.hanning(6) * a
np.nansum(np.sqrt(a), 0), np.nanmean(np.sqrt(a)), np.linalg.norm(a), np.linalg.norm(a, 1, 0), np.linalg.norm(a, 3, 1)
a @ b.T, a[0] @ b.T, a[None] @ b[0], np.dot(a, b[0]), np.vdot(a, b), np.inner(a, b), np.tensordot(a, b, 2)
np.einsum("ij,kj->ik", a, b), np.einsum("...j,j", a, b[0]), np.einsum("ij,kj,k", a, b, a[:, 0])
np.cross(a[:, :3], b[:, 3:]), *np.gradient(a), np.trapezoid(a), np.sinc(a)
np.hypot(a, b), np.logaddexp(a, b), np.deg2rad(a), np.degrees(a), abs(a) ** b, a**3, 2**a, abs(a) ** 0.5
np.exp(a), np.expm1(a), np.log(a), np.log1p(a), np.tanh(a), np.sin(a), np.cos(a), np.arctan2(a, b)
np.vecdot(a, b), np.vecdot(a, b, axis=0), np.cross(a[:3], b[:3], axis=0), np.linalg.norm(a, 1), np.linalg.norm(a, np.inf)
a.var(0, where=b > -1), np.nanstd(np.sqrt(a), 1, ddof=2), np.nanmean(np.sqrt(a), where=b > 0), *np.average(a, 0, abs(b), True)
"""


def function_of(line):
    return eval(f"lambda a, b, i: ({line},)", {"np": np})


@pytest.mark.parametrize("line", EXACT.strip().splitlines())
def test_exact(normal, line):
    check_exact(function_of(line), normal(5, 6), normal(5, 6), np.array([3, 0, 4, 3]))


@pytest.mark.parametrize("line", CLOSE.strip().splitlines())
def test_close(normal, line):
    check_close(function_of(line), normal(5, 6), normal(5, 6), np.array([3, 0, 4, 3]))


def test_one_update_in_each_row(normal):
    def gradient(p, labels):
        p = p.copy()
        p[np.arange(len(p)), labels] -= 1
        return p

    check_exact(gradient, normal(7, 5), np.array([0, 4, -1, 2, 2, 1, 3]))


def test_assigning_rows_of_which_there_happens_to_be_one(normal):
    def f(x):
        x[0] = x[1:]

    fusec.jit(f, strict=True)(x := normal(2, 5))
    assert (x[0] == x[1]).all()


def test_assigning_a_list_of_positions(normal):
    def with_edges(u):
        u = u.copy()
        u[[0, -1]] = 0
        u[:, [2, 0]] = u[:, :2] + 1
        return u

    check_exact(with_edges, normal(7, 5))


def updating(statements):
    """A function that runs the statements on `z`, a copy of `a`, and gives it."""
    scope = {"np": np}
    exec(f"def f(a, b, i): z = a.copy(); m = b[:, 0] > 0; {statements}; return z", scope)
    return scope["f"]


SCATTERS = """
z[i] = b[: len(i)]; z[i[:2], 1:] += 1; z[0] = [a[0, 0]] * 6
z[:, i] = b[:, : len(i)]; z[i, i[::-1]] = b[0, 0]; z[np.triu_indices(5, 1)] = 0
np.put_along_axis(z, b.argmax(1)[:, None], -1, 1); np.fill_diagonal(z, 9); np.putmask(z, b > 1, b)
np.maximum.at(z, i, b[: len(i)]); np.minimum.at(z, (slice(None), i), b[:, :1])
z = np.signbit(b).astype(np.int8); np.add.at(z, i, 100); np.minimum.at(z, (i, i), -3)
m[0] = m[1:2]; np.subtract.at(z, (i[:1], i[:1]), 1); np.add.at(z, m, 1)
"""


@pytest.mark.parametrize("statements", SCATTERS.strip().splitlines())
def test_scatters(normal, statements):
    """With repeated and negative positions, and with values that sums and keys could lose."""
    a, b = normal(2, 7, 6)
    a[1, :3], a[3, 0], b[2, 1:3] = [-0.0, np.nan, -np.inf], np.nan, [np.nan, np.inf]
    check_exact(updating(statements), a, b, np.array([3, 0, -2, 3, 5]))


def test_scatters_of_many_rows(normal, target):
    def f(x, rows, at):
        total, last = x.copy(), x.copy()
        np.add.at(total, at, rows)
        last[at] = rows
        return total, last

    check_close(f, normal(90, 5), normal(300, 5), (normal(300) * 20).astype(int))
    with pytest.raises(fusec.FusecError, match="out of bounds"):
        fusec.jit(f)(normal(90, 5), normal(300, 5), np.arange(300))


MASKED_ROWS = """
z[m] = b[m] * 2; z[~m] += b[0]; z[b[:, 1] > 1] = b[1]; z[m, 1] *= -1; z[m, 2:4] = [3, a[0, 0]]
z[:, b[0] > 0] = b[:, :1]; z[..., b[1] > 0] -= b[..., b[1] > 0]; z[None][0, :, b[2] > 1] = a[:, 0]
z[m] /= np.linalg.norm(z[m], axis=1, keepdims=True); z[m] -= b[m][:, 1, None]; z[m] = z[m] @ b[:6]
z = np.stack([a[m].mean(0), a[m].std(axis=0, ddof=1), b[m].max(0), a[m, 1].sum() + b[m].min(1).mean() + a[0]])
z = np.stack([a, b], -1); z[a > 0] = z[a > 0][:, ::-1] + z[a > 0].sum(0) - a[b > 0].max()
"""


@pytest.mark.parametrize("statements", MASKED_ROWS.strip().splitlines())
def test_masks_of_rows(normal, statements):
    check_close(updating(statements), normal(40, 6), normal(40, 6), None)


def test_an_empty_selection_has_no_maximum(normal):
    with pytest.raises(fusec.FusecError, match="empty selection"):
        fusec.jit(updating("z = a[b > 9].max()"), strict=True)(normal(40, 6), normal(40, 6), None)


@pytest.mark.parametrize("lengths", [(300, 4), (20, 50), (1, 1), (200, 90)])
def test_convolving(normal, lengths):
    def f(x, v):
        return (
            np.convolve(x, v),
            np.convolve(x, v, "same"),
            *(np.correlate(x, v, m) for m in ("valid", "same")),
        )

    x, v = map(normal, lengths)
    check_close(f, x, v)
    v[0] = np.inf
    check_close(f, x, v)


def test_searching(normal):
    def f(x, knots, y):
        found = (
            np.searchsorted(knots, x),
            knots.searchsorted(x, "right"),
            np.digitize(x, [-1, 0, 1]),
        )
        return *found, np.interp(x, knots, y), np.interp(x, knots, y, left=-9, right=9)

    jitted = fusec.jit(f)
    for count in (7, 5, 9, 1):
        knots, y = np.sort(np.round(normal(count), 1)), normal(count)
        x = np.r_[normal(200), knots, np.nan, np.inf, -np.inf].astype(np.float32)
        y[count // 2] = np.inf
        assert_close(jitted(x, knots, y), f(x, knots, y), 1e-14)


def test_statistics(normal):
    def counts(x, labels):
        totals = np.bincount(labels, minlength=9), np.bincount(labels, x, 9)
        return *totals, *np.histogram(x, 7), np.histogram(x, 4, (-1, 1), density=True)[0]

    x, labels = np.round(normal(500), 1), np.arange(500) ** 2 % 7
    assert_close(fusec.jit(counts)(x, labels), counts(x, labels), 1e-14)
    check_close(lambda x: (np.cov(x), np.cov(x[0], x[1], ddof=0), np.corrcoef(x.T)), normal(5, 40))


def test_views_of_and_writes_to_arrays_whose_values_are_known(normal):
    def f(x):
        made, diagonal, running = np.ones((3, 3)), np.zeros((3, 3)), np.zeros(3)
        views = np.flip(made, 0), np.atleast_3d(made), np.array_split(made, 2)[1]
        made[1:] += x[1:]
        views[0][0] = 5
        np.fill_diagonal(diagonal, 2)
        np.median(diagonal + 1, 0, out=running)[0] += x[0, 0]
        return made, *views, diagonal * x, running

    check_exact(f, normal(3, 3))


VIEWS = """
np.lib.stride_tricks.sliding_window_view(a, 2, 0), np.diagonal(a, 1), np.diag(a), a.diagonal(-2)[1:]
np.einsum("ij->ji", a), np.einsum("ii->i", a[:, :5]), np.einsum("...j", a), np.einsum("ij->i", a)
np.flip(a), np.rot90(a), np.moveaxis(a, 0, 1), np.expand_dims(a, 0), np.atleast_3d(a), a.real, np.real(a)
*np.split(a, 2, 1), *np.array_split(a, 2), *np.unstack(a[:2]), np.matrix_transpose(a), np.linalg.diagonal(a)
a.astype(a.dtype, copy=False), np.asarray(a), a.ravel(), a.flatten(), np.diff(a, 0), *np.meshgrid(a[0], a[1])
"""


@pytest.mark.parametrize("line", VIEWS.strip().splitlines())
def test_a_view_follows_later_writes_and_a_copy_does_not(normal, line):
    taken = function_of(line)

    def f(x):
        views = taken(a := x + 1, None, None)
        a *= 2
        return *views, *(view + 0 for view in views)

    check_exact(f, normal(5, 6).round())


NEW_ARRAYS = (
    "a.min(1); a + b; a[:1] + a[:, :1]; np.concatenate([a, a], 1); b[:, [3, 1]]; np.pad(a, 1)"
)


@pytest.mark.parametrize("line", NEW_ARRAYS.split("; "))
def test_reshaping_a_new_array_gives_a_view_only_where_numpy_s_layout_allows(normal, line):
    made = function_of(line)

    def f(a, b):
        (x,) = made(a, b, None)
        x.reshape(-1)[:] = 0
        return x

    check_exact(f, np.asfortranarray(normal(3, 4, 5)), normal(3, 4, 5))


def test_a_write_that_no_graph_can_make_runs_unjitted(normal):
    def f(x):
        np.einsum("ii->i", x)[:] = 0

    with pytest.raises(fusec.FusecError, match="a view from einsum cannot be written to"):
        fusec.jit(f, strict=True)(normal(3, 3))
    fusec.jit(f)(x := normal(3, 3))
    assert not x.diagonal().any()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bool])
def test_the_padding_around_one_repeated_element(target, dtype):
    check_exact(lambda x: np.pad(np.repeat(x, 2), 2), np.ones(1, dtype))


@pytest.mark.parametrize("mode", ["edge", "wrap", "reflect", "symmetric"])
def test_margins_that_fit_the_array_and_margins_that_are_longer(normal, mode):
    def margins(x):
        return np.pad(x, (2, 0), mode), np.pad(x, (len(x) - 1, 11), mode)

    jitted = fusec.jit(margins, strict=True)
    for x in map(normal, (40, 3, 1)):
        for actual, expected in zip(jitted(x), margins(x), strict=True):
            np.testing.assert_array_equal(actual, expected)


def test_a_symbolic_size_that_must_be_one(normal):
    def f(x):
        out = np.zeros((1, 20), x.dtype)
        out[...] = x[1::3]
        return out

    check_exact(f, normal(3, 20))


def test_masked_selections(normal):
    def f(x, y, scale=0.5):
        out, low = np.zeros_like(x), x < 0
        out[low] = np.exp(x[low]) * y[low] + x.mean()
        out[~low] = scale * np.clip(x[~low], None, 1)
        out[y > 1] *= 2
        return out, x[low].sum(), y[low].mean(), x[y > 0].std(), (y[low] > 9).any()

    check_close(f, normal(30, 41), normal(30, 41))


def test_python_numbers_from_arrays(normal):
    def f(x, scale):
        top, log = float(x.max()), {"count": int((x > 0).sum()), "at": x.argmax().item()}
        shifted = np.clip(x / top, -top, None) - (1 - top) * scale / len(x)
        return shifted, -top + x[0], abs(top - 3) // 2, top > 1, bool(x.any()), int(x.min()), log

    jitted = fusec.jit(f)
    for x, scale in ((normal(50), 0.5), (normal(60), 2.0)):
        (array, *numbers), (expected, *wanted) = jitted(x, scale), f(x, scale)
        np.testing.assert_array_equal(array, expected, strict=True)
        assert repr(numbers) == repr(wanted)
    for g in (
        lambda x: 1 / float(x[0]),
        lambda x: x + int(x[0]),
        lambda x: x if float(x[0]) else 0,
    ):
        check_exact(g, x)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def normal_cdf(x):
    return 0.5 + 0.5 * np.vectorize(math.erf)(x / math.sqrt(2))


NN = {
    "relu": (lambda x, v: nn.relu(x), lambda x, v: x * (x > 0)),
    "sigmoid": (lambda x, v: nn.sigmoid(x), lambda x, v: 0.5 + 0.5 * np.tanh(x / 2)),
    "silu": (lambda x, v: nn.silu(x), lambda x, v: x / (1 + np.exp(-x))),
    "softplus": (lambda x, v: nn.softplus(x), lambda x, v: np.log(1 + np.exp(x))),
    "gelu": (lambda x, v: nn.gelu(x), lambda x, v: x * normal_cdf(x)),
    "gelu by tanh": (
        lambda x, v: nn.gelu(x, "tanh"),
        lambda x, v: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    ),
    "softmax": (lambda x, v: nn.softmax(x, 0), lambda x, v: softmax(x.T).T),
    "log_softmax": (lambda x, v: nn.log_softmax(x), lambda x, v: np.log(softmax(x))),
    "logsumexp": (lambda x, v: nn.logsumexp(x), lambda x, v: np.log(np.exp(x).sum())),
    "cross_entropy": (
        lambda x, v: nn.cross_entropy(x, np.arange(9) * 2),
        lambda x, v: -np.log(softmax(x))[np.arange(9), np.arange(9) * 2],
    ),
    "layer_norm": (
        lambda x, v: nn.layer_norm(x, v, -v),
        lambda x, v: (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5) * v - v,
    ),
    "rms_norm": (
        lambda x, v: nn.rms_norm(x, v, eps=0.5),
        lambda x, v: x / np.sqrt((x**2).mean(1)[:, None] + 0.5) * v,
    ),
    "batch_norm in inference": (
        lambda x, v: nn.batch_norm(x, v, -v, v, v * v, training=False, eps=0.5)[0],
        lambda x, v: (x - v) / np.sqrt(v * v + 0.5) * v - v,
    ),
}


@pytest.mark.parametrize("name", NN)
def test_nn_functions_run_jitted_and_not(normal, name):
    function, formula = NN[name]
    x, v = normal(9, 200), normal(200)
    expected = formula(x.astype(np.float64), v.astype(np.float64))
    for result in (function(x, v), fusec.jit(function)(x, v)):
        assert result.dtype == np.float32
        assert_close(result, expected)


@pytest.mark.parametrize("order", "CFA")
def test_an_order_that_is_asked_for(normal, order):
    def f(x):
        return (
            np.add(x, 1, order=order),
            np.ones_like(x, order=order),
            x.copy(order.replace("A", "F")),
        )

    for x in (normal(5, 6), normal(6, 5).T):
        got, wanted = fusec.jit(f)(x), f(x)
        assert [y.strides for y in got] == [y.strides for y in wanted]
        assert_close(got, wanted, 0)


@pytest.mark.parametrize(
    "function",
    [
        np.ascontiguousarray,
        np.asfortranarray,
        np.ravel,
        lambda x: x.copy(),
        lambda x: x.reshape(-1),
    ],
)
@pytest.mark.parametrize("first", range(3))
def test_contiguity_is_followed_from_call_to_call(normal, function, first):
    layouts = [normal(20, 12), normal(12, 20).T, normal(40, 12)[::2]]
    jitted = fusec.jit(lambda x: function(x))
    for x in layouts[first:] + layouts[:first]:
        got, wanted = jitted(x), function(x)
        assert_close(got, wanted, 0)
        assert got.strides == wanted.strides
        assert np.shares_memory(got, x) == np.shares_memory(wanted, x)
