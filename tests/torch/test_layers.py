"""Layers that torch has one op for, and that fusec takes apart."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch_support import assert_same, check, check_gradients, compiled


@pytest.fixture
def stays_in_fusec(capsys):
    yield
    report = capsys.readouterr().out
    assert "fused parts" in report and "In torch:" not in report


def check_layer(layer, *inputs, **options):
    names, weights = zip(*layer.named_parameters(), strict=True)

    def run(*tensors):
        x, *states = tensors[len(names) :]
        given = [tuple(states)] if len(states) > 1 else states
        return functional_call(layer, dict(zip(names, tensors, strict=False)), (x, *given))

    with torch._dynamo.config.patch(allow_rnn=True):
        check_gradients(run, *(each.detach() for each in weights), *inputs, **options)


@pytest.mark.parametrize(
    ("kind", "settings", "states"),
    [
        (nn.LSTM, {"bidirectional": True, "batch_first": True}, [(2, 5, 4)] * 2),
        (nn.GRU, {"num_layers": 2}, [(2, 3, 4)]),
        (nn.RNN, {"bias": False}, []),
        (nn.RNN, {"nonlinearity": "relu"}, []),
    ],
)
def test_a_recurrent_layer_is_a_loop(kind, settings, states, stays_in_fusec):
    check_layer(kind(6, 4, **settings), *map(torch.randn, [(5, 3, 6), *states]), explain=True)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_under_autocast(kind, stays_in_fusec):
    layer, x, results = kind(6, 4), torch.randn(5, 3, 6), []
    for run, is_cast in (compiled(layer, explain=True), True), (layer, False):
        with torch._dynamo.config.patch(allow_rnn=True), torch.autocast("cpu", enabled=is_cast):
            y = run(x)[0]
        results.append([y, *torch.autograd.grad(y.float().square().sum(), [*layer.parameters()])])
    # Eager's GRU adds its state, which stays in float32.
    assert results[0][0].dtype is (torch.float32 if kind is nn.GRU else torch.bfloat16)
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).norm() <= 2**-6 * exact.norm()


@pytest.mark.parametrize("is_norm_first", [False, True])
def test_encoder_layers_under_autocast(is_norm_first, stays_in_fusec):
    settings = {"batch_first": True, "norm_first": is_norm_first}
    layers = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 12, **settings) for _ in range(2)))
    x = torch.randn(3, 5, 8)
    with torch.no_grad():
        exact = layers.eval()(x)
        with torch.autocast("cpu"):
            ours, theirs = compiled(layers, explain=True)(x), layers(x)
    assert ours.dtype is theirs.dtype is torch.bfloat16
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_an_lstm_with_projections_is_traced_by_torch():
    layer, x = nn.LSTM(3, 4, proj_size=2), torch.randn(1, 2, 3)
    with torch._dynamo.config.patch(allow_rnn=True), torch.no_grad():
        assert_same(compiled(layer)(x), layer(x))


@pytest.mark.parametrize("is_padding", [False, True])
def test_an_encoder_layer_in_inference(is_padding, stays_in_fusec):
    settings = {"norm_first": True, "activation": "gelu"} if is_padding else {}
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **settings).eval()
    # The first sample, or the first query, sees no key.
    hidden = torch.ones(3 if is_padding else 5, 5, dtype=torch.bool).triu()
    masks = {"src_key_padding_mask" if is_padding else "src_mask": hidden}
    with torch.no_grad():
        check(lambda x: layer(x, **masks), torch.randn(3, 5, 8), explain=True)


def test_pads_with_a_tensors_own_elements(stays_in_fusec):
    def pads(x):
        cases = (3, 0), (1, 3, 2, 2), (0, 1, 1, 0, 1, 1)
        return [
            F.pad(x if len(widths) > 2 else x[0], widths, mode)
            for widths in cases
            for mode in ("reflect", "replicate")
        ]

    check_gradients(pads, torch.randn(2, 2, 3, 4), explain=True)


def test_weight_norm_and_a_loss_for_each_pixel(stays_in_fusec):
    def losses(v, first, last, labels):
        x = torch._weight_norm(v, first, 0) + torch._weight_norm(v, last, 3)
        return [F.cross_entropy(x, labels, ignore_index=1, reduction=r) for r in ("mean", "none")]

    scales = torch.randn(2, 1, 1, 1), torch.randn(1, 1, 1, 5)
    check_gradients(
        losses, torch.randn(2, 3, 4, 5), *scales, torch.randint(3, (2, 4, 5)), explain=True
    )


def test_instance_norm_of_values_far_from_zero(stays_in_fusec):
    def norms(x, weight, bias):
        return F.instance_norm(x + 30, weight=weight, bias=bias), F.instance_norm(x[0].mT, eps=0.1)

    check_gradients(norms, torch.randn(2, 3, 4, 5), torch.randn(3), torch.randn(3), explain=True)


def test_instance_norm_keeps_running_statistics():
    def norm(x, mean, var):
        return F.instance_norm(x, mean, var)

    check(norm, torch.randn(2, 3, 5), torch.zeros(3), torch.ones(3))


def test_a_channel_shuffle(stays_in_fusec):
    check(lambda x: F.channel_shuffle(x, 2) + 1, torch.randn(2, 6, 8), explain=True)


def test_windows_and_their_sums(stays_in_fusec):
    def windows(x):
        geometry = {"kernel_size": (3, 2), "dilation": (1, 2), "padding": (1, 0), "stride": (2, 1)}
        return F.fold(F.unfold(x, **geometry).sin(), (5, 6), **geometry), x.unfold(2, 3, 2) + 1

    check_gradients(windows, torch.randn(2, 3, 5, 6), explain=True)


def test_ops_that_name_strides(stays_in_fusec):
    def pooled(x):
        y = x.sin()
        y[:, 1] *= 2
        return F.adaptive_avg_pool1d(y.mT, 1) + 1, y.mT.as_strided((6, 4), (1, 6)) + 1

    check_gradients(pooled, torch.randn(2, 3, 4), explain=True)


@pytest.mark.parametrize(("strides", "offset"), [((2, 1), 0), ((1, 1), None)])
def test_strides_that_do_more_than_rearrange_stay_in_torch(strides, offset):
    def read(x):
        return x.as_strided((3, 2), strides, offset) + 1

    run, memory = compiled(read), torch.randn(9)
    for x in memory[:6], memory[2:8]:
        assert_same(run(x), read(x))


def test_a_random_draw_splits_no_part(capsys):
    def layer(x):
        y = x.exp()
        return x.sin(), y, y * (torch.rand(3, 1) < 2)

    check(layer, torch.randn(3, 4), explain=True)
    assert "fused parts: 1, ops in torch: 1" in capsys.readouterr().out
