"""The zoo's architectures that transformers lacks, cut down to two or three stages."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

_LAYERS = {
    1: (nn.Conv1d, nn.BatchNorm1d, nn.MaxPool1d, nn.ConvTranspose1d),
    2: (nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d, nn.ConvTranspose2d),
    3: (nn.Conv3d, nn.BatchNorm3d, nn.MaxPool3d, nn.ConvTranspose3d),
}


def conv_bn(inputs, outputs, size=1, stride=1, groups=1, rank=2, activation=nn.ReLU):
    conv, norm, *_ = _LAYERS[rank]
    padding = [n // 2 for n in size] if isinstance(size, tuple) else size // 2
    layer = conv(inputs, outputs, size, stride, padding, groups=groups, bias=False)
    return nn.Sequential(layer, norm(outputs), activation())


def _classifier(channels):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 37))


class Residual(nn.Module):
    def __init__(self, *layers, shortcut=None, activation=nn.Identity):
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()
        self.activation = activation()

    def forward(self, x):
        return self.activation(self.body(x) + self.shortcut(x))


class Branches(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


class Apply(nn.Module):
    def __init__(self, function, *arguments):
        super().__init__()
        self.function, self.arguments = function, arguments

    def forward(self, x):
        return self.function(x, *self.arguments)


def resnext():
    def block(inputs, outputs, stride):
        return Residual(
            conv_bn(inputs, outputs // 2),
            conv_bn(outputs // 2, outputs // 2, 3, stride, groups=16),
            conv_bn(outputs // 2, outputs, activation=nn.Identity),
            shortcut=conv_bn(inputs, outputs, 1, stride, activation=nn.Identity),
            activation=nn.ReLU,
        )

    stem = conv_bn(3, 48, 7, 2), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, block(48, 192, 1), block(192, 384, 2), _classifier(384))


def densenet():
    def norm_conv(inputs, outputs, size):
        conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
        return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), conv)

    def layer(inputs):
        grown = nn.Sequential(norm_conv(inputs, 96, 1), norm_conv(96, 24, 3))
        return Branches([nn.Identity(), grown])

    transition = norm_conv(96, 48, 1), nn.AvgPool2d(2)
    stages = layer(48), layer(72), *transition, layer(48), layer(72)
    return nn.Sequential(conv_bn(3, 48, 5, 4), *stages, _classifier(96))


def inception():
    def block(inputs):
        factored = conv_bn(inputs, 48), conv_bn(48, 48, (1, 7)), conv_bn(48, 56, (7, 1))
        wide = conv_bn(inputs, 24), conv_bn(24, 40, 5)
        pooled = nn.AvgPool2d(3, 1, 1), conv_bn(inputs, 32)
        return Branches(
            [conv_bn(inputs, 48), *(nn.Sequential(*x) for x in (factored, wide, pooled))]
        )

    reduction = Branches([conv_bn(176, 96, 3, 2), nn.MaxPool2d(3, 2, 1)])
    return nn.Sequential(conv_bn(3, 64, 5, 4), block(64), reduction, _classifier(272))


class ShuffleUnit(nn.Module):
    def __init__(self, channels):
        super().__init__()
        half = channels // 2
        depthwise = conv_bn(half, half, 3, groups=half, activation=nn.Identity)
        self.body = nn.Sequential(conv_bn(half, half), depthwise, conv_bn(half, half))

    def forward(self, x):
        kept, changed = x.chunk(2, 1)
        joined = torch.cat([kept, self.body(changed)], 1)
        return joined.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def shufflenet():
    stem = conv_bn(3, 24, 3, 2), nn.MaxPool2d(3, 2, 1), conv_bn(24, 116)
    return nn.Sequential(*stem, ShuffleUnit(116), ShuffleUnit(116), _classifier(116))


def mlp_mixer(patches=169, width=264):
    def mlp(size, hidden):
        return nn.Linear(size, hidden), nn.GELU(), nn.Linear(hidden, size)

    swap = Apply(torch.transpose, 1, 2)
    layers = [nn.Conv2d(3, width, 14, 14), nn.Flatten(2), swap]
    for _ in range(2):
        layers.append(Residual(nn.LayerNorm(width), swap, *mlp(patches, 136), swap))
        layers.append(Residual(nn.LayerNorm(width), *mlp(width, 4 * width)))
    return nn.Sequential(*layers, nn.LayerNorm(width), Apply(torch.mean, 1), nn.Linear(width, 37))


def transformer_encoder():
    layer = nn.TransformerEncoderLayer(320, 5, 1096, batch_first=True)
    return nn.Sequential(
        nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(320, 37)
    )


def video_resnet():
    def block(inputs, outputs, stride):
        return Residual(
            conv_bn(inputs, outputs, 3, stride, rank=3),
            conv_bn(outputs, outputs, 3, rank=3, activation=nn.Identity),
            shortcut=conv_bn(inputs, outputs, 1, stride, rank=3, activation=nn.Identity),
            activation=nn.ReLU,
        )

    head = nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(56, 37)
    return nn.Sequential(conv_bn(3, 24, (3, 7, 7), (1, 2, 2), rank=3), block(24, 56, 2), *head)


class UNet(nn.Module):
    """One level of a U-Net, around the levels of the remaining widths."""

    def __init__(self, inputs, width, *deeper, rank=2):
        super().__init__()
        *_, pool, transposed = _LAYERS[rank]
        self.down, self.inner = conv_bn(inputs, width, 3, rank=rank), None
        if deeper:
            below = UNet(width, *deeper, rank=rank)
            self.inner = nn.Sequential(pool(2), below, transposed(deeper[0], width, 2, 2))
        self.up = conv_bn(2 * width if deeper else width, width, 3, rank=rank)

    def forward(self, x):
        x = self.down(x)
        return self.up(x if self.inner is None else torch.cat([x, self.inner(x)], 1))


def unet():
    return nn.Sequential(UNet(3, 20, 40, 80), nn.Conv2d(20, 5, 1))


def unet_3d():
    return nn.Sequential(UNet(1, 12, 24, rank=3), nn.Conv3d(12, 3, 1))


class TimedBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(8, n), nn.SiLU(), nn.Conv2d(n, outputs, 3, padding=1))
            for n in (inputs, outputs)
        )
        self.time, self.shortcut = nn.Linear(64, outputs), nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time):
        return self.second(self.first(x) + self.time(time)[..., None, None]) + self.shortcut(x)


class DiffusionUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(4, 48, 3, padding=1), nn.Conv2d(48, 4, 3, padding=1)
        self.down, self.up = TimedBlock(48, 48), TimedBlock(144, 48)
        self.shrink = nn.Conv2d(48, 96, 3, 2, 1)
        self.norm, self.qkv = nn.GroupNorm(8, 96), nn.Linear(96, 3 * 96)

    def forward(self, x, steps):
        angles = steps[:, None] * torch.exp(torch.arange(32) * -0.28)
        time = torch.cat([angles.sin(), angles.cos()], 1)
        skip = self.down(self.stem(x), time)
        x = self.shrink(skip)
        tokens = self.qkv(self.norm(x).flatten(2).transpose(1, 2))
        q, k, v = tokens.unflatten(2, (3, 2, 48)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v).transpose(2, 3).reshape(x.shape)
        return self.head(self.up(torch.cat([F.interpolate(x, scale_factor=2.0), skip], 1), time))


class FeaturePyramid(nn.Module):
    def __init__(self, widths=(3, 40, 72, 136)):
        super().__init__()
        self.stages = nn.ModuleList(conv_bn(a, b, 3, 2) for a, b in pairwise(widths))
        self.laterals = nn.ModuleList(nn.Conv2d(n, 56, 1) for n in widths[1:])
        self.head = nn.Conv2d(56, 21, 3, padding=2, dilation=2)

    def forward(self, image):
        x, levels = image, []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            levels.append(lateral(x := stage(x)))
        x = levels.pop()
        for level in reversed(levels):
            x = level + F.interpolate(x, level.shape[2:], mode="bilinear")
        return F.interpolate(self.head(x), image.shape[2:], mode="bilinear")


def style_transfer():
    def conv(inputs, outputs, size, stride=1):
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, padding_mode="reflect")
        return layer, nn.InstanceNorm2d(outputs, affine=True)

    middle = Residual(*conv(56, 56, 3), nn.ReLU(), *conv(56, 56, 3))
    down = *conv(3, 28, 7), nn.ReLU(), *conv(28, 56, 3, 2), nn.ReLU()
    return nn.Sequential(*down, middle, conv(56, 12, 3)[0], nn.PixelShuffle(2), nn.Tanh())


def dcgan():
    layers = [nn.ConvTranspose2d(100, 168, 5, bias=False)]
    for inputs, outputs in pairwise((168, 84, 42, 3)):
        up = nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False)
        layers += nn.BatchNorm2d(inputs), nn.LeakyReLU(0.2), up
    return nn.Sequential(*layers, nn.Tanh())


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)[0]


def conformer(width=176):
    def feed_forward():
        layers = nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
        return Residual(nn.LayerNorm(width), *layers, Apply(torch.mul, 0.5))

    swap = Apply(torch.transpose, 1, 2)
    gated = nn.Conv1d(width, 2 * width, 1), nn.GLU(1)
    depthwise = conv_bn(width, width, 31, groups=width, rank=1, activation=nn.SiLU)
    return nn.Sequential(
        *(nn.Conv1d(80, width, 5, 4), nn.ReLU(), swap, feed_forward()),
        Residual(nn.LayerNorm(width), SelfAttention(width, 4, batch_first=True)),
        Residual(nn.LayerNorm(width), swap, *gated, depthwise, nn.Conv1d(width, width, 1), swap),
        *(feed_forward(), nn.LayerNorm(width), nn.Linear(width, 129)),
    )


class WaveNet(nn.Module):
    def __init__(self, width=56, dilations=(1, 4, 16)):
        super().__init__()
        self.stem = nn.Conv1d(1, width, 1)
        self.gates = nn.ModuleList(nn.Conv1d(width, 2 * width, 2, dilation=n) for n in dilations)
        self.mixers = nn.ModuleList(nn.Conv1d(width, 2 * width, 1) for _ in dilations)
        self.head = nn.Sequential(nn.ReLU(), nn.Conv1d(width, 30, 1))

    def forward(self, x):
        x, total = self.stem(x), 0
        for gate, mixer in zip(self.gates, self.mixers, strict=True):
            signal, opening = gate(F.pad(x, (gate.dilation[0], 0))).chunk(2, 1)
            residual, skip = mixer(signal.tanh() * opening.sigmoid()).chunk(2, 1)
            x, total = x + residual, total + skip
        return self.head(total)


class Tagger(nn.Module):
    """Labels each token with one of torch's recurrent layers."""

    def __init__(self, kind, **options):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(3001, 136), kind(136, 200, **options)
        self.head = nn.Linear(400 if self.layers.bidirectional else 200, 301)

    def forward(self, ids):
        return self.head(self.layers(self.embedding(ids))[0])


class UnrolledLstm(nn.Module):
    """A decoder that calls a cell in a Python loop, and attends to its input at each step."""

    def __init__(self, width=232, steps=7):
        super().__init__()
        self.cell, self.steps = nn.LSTMCell(width, width), steps
        self.head = nn.Linear(width, 301)

    def forward(self, memory):
        hidden = cell = memory.mean(1)
        outputs = []
        for _ in range(self.steps):
            weights = (memory @ hidden[..., None]).softmax(1)
            hidden, cell = self.cell((weights * memory).sum(1), (hidden, cell))
            outputs.append(hidden)
        return self.head(torch.stack(outputs, 1))


class GraphSage(nn.Module):
    def __init__(self, widths=(100, 136, 47)):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2 * a, b) for a, b in pairwise(widths))

    def forward(self, x, edges):
        sources, targets = edges
        degrees = x.new_ones(len(x)).scatter_add(0, targets, x.new_ones(len(targets)))
        for layer in self.layers:
            places = targets[:, None].expand(-1, x.shape[1])
            totals = torch.zeros_like(x).scatter_add(0, places, x[sources])
            x = F.normalize(F.elu(layer(torch.cat([x, totals / degrees[:, None]], 1))))
        return x
