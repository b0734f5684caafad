"""The zoo's architectures: a few layers of each, with random weights, at awkward sizes.

Another set is another file with a table of this form, which `zoo.py --models FILE` runs.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import transformers
import zoo_networks as networks
from torch import nn


class Architecture(NamedTuple):
    build: Callable[[], nn.Module]
    inputs: dict[str, Callable[[], torch.Tensor]]
    """A function that makes each argument, by its name in `forward`. The first is positional."""
    exports: bool = True
    """Whether torch can export it to ONNX."""


def floats(*shape):
    return partial(torch.randn, shape)


def integers(*shape, below=1000):
    return partial(torch.randint, 3, below, shape)


def padding_mask(batch, length):
    """Each row has a little more padding than the one before."""
    return lambda: (torch.arange(length) < length - 5 * torch.arange(batch)[:, None]).long()


def text(batch, length, is_padded=False):
    mask = {"attention_mask": padding_mask(batch, length)} if is_padded else {}
    return {"input_ids": integers(batch, length), **mask}


def images(batch, size):
    return {"pixel_values": floats(batch, 3, size, size)}


def from_transformers(class_name, inputs, **settings):
    def build():
        kind = getattr(transformers, class_name)
        config = kind.config_class(**settings)
        config.use_cache = False
        return kind(config)

    return Architecture(build, inputs)


def own(build, *shape):
    """Returns an architecture whose one argument is a tensor of floats."""
    return Architecture(build, {"input": floats(*shape)})


hf = from_transformers
BLOCKS = {"hidden_size": 320, "num_hidden_layers": 2, "num_attention_heads": 5}
ENCODER = BLOCKS | {"intermediate_size": 1096}
TEXT_ENCODER = ENCODER | {"vocab_size": 3001}
DECODER = BLOCKS | {"intermediate_size": 864, "vocab_size": 3001}
_GROUPED = DECODER | {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 336}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_SEQ2SEQ = _TOKENS | {"d_model": 264, "vocab_size": 3001}
for _side in ("encoder", "decoder"):
    _SEQ2SEQ |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 6, f"{_side}_ffn_dim": 1000}
_PADDED = text(3, 109, is_padded=True)
_TARGETS = {"decoder_input_ids": integers(3, 43)}

MODELS = {
    # Decoders.
    "gpt2": hf("GPT2LMHeadModel", text(3, 97), **BLOCKS, vocab_size=3001),
    "llama": hf("LlamaForCausalLM", text(3, 97), **DECODER),
    "qwen3-long": hf("Qwen3ForCausalLM", text(1, 613), **_GROUPED, head_dim=56),
    "gemma2": hf("Gemma2ForCausalLM", text(2, 151), **_GROUPED, head_dim=48, sliding_window=67),
    "opt": hf("OPTForCausalLM", _PADDED, **BLOCKS, ffn_dim=1096, vocab_size=3001),
    "bloom": hf("BloomForCausalLM", text(3, 97), **BLOCKS, vocab_size=3001),
    "olmoe": hf(
        "OlmoeForCausalLM",
        text(3, 97),
        **DECODER | {"intermediate_size": 216, "num_experts": 6, "num_experts_per_tok": 2},
    )._replace(exports=False),
    # Encoders, and encoders with decoders.
    "bert": hf("BertForSequenceClassification", _PADDED, **TEXT_ENCODER),
    "deberta": hf(
        "DebertaV2ForTokenClassification",
        _PADDED,
        **TEXT_ENCODER,
        relative_attention=True,
        pos_att_type=["c2p", "p2c"],
        position_buckets=64,
    ),
    "modernbert": hf("ModernBertForMaskedLM", text(2, 211, True), **DECODER, pad_token_id=0),
    "t5": hf(
        "T5ForConditionalGeneration",
        _PADDED | _TARGETS,
        d_model=264,
        d_kv=44,
        d_ff=1000,
        num_heads=6,
        num_layers=1,
        vocab_size=3001,
    ),
    "vit": hf("ViTForImageClassification", images(3, 176), **ENCODER, image_size=176),
    "torch-encoder": own(networks.transformer_encoder, 3, 109, 320),
    "mlp-mixer": own(networks.mlp_mixer, 3, 3, 182, 182),
    # Convolutional networks.
    "resnet": hf(
        "ResNetForImageClassification",
        images(3, 150),
        layer_type="basic",
        depths=[1, 1, 1],
        hidden_sizes=[56, 104, 200],
        embedding_size=56,
    ),
    "resnext": own(networks.resnext, 3, 3, 150, 150),
    "densenet": own(networks.densenet, 5, 3, 150, 150),
    "inception": own(networks.inception, 3, 3, 139, 139),
    "shufflenet": own(networks.shufflenet, 5, 3, 170, 170),
    "efficientnet": hf(
        "EfficientNetForImageClassification",
        images(3, 150),
        width_coefficient=1.0,
        depth_coefficient=1.0,
        hidden_dim=1280,
        in_channels=[32, 16, 24],
        out_channels=[16, 24, 40],
        kernel_sizes=[3, 3, 5],
        strides=[1, 2, 2],
        num_block_repeats=[1, 1, 1],
        expand_ratios=[1, 6, 6],
        initializer_range=0.2,
    ),
    "convnext": hf(
        "ConvNextForImageClassification",
        images(3, 156),
        num_stages=2,
        depths=[1, 1],
        hidden_sizes=[72, 136],
        layer_scale_init_value=0.5,
    ),
    "poolformer": hf(
        "PoolFormerForImageClassification",
        images(3, 150),
        num_encoder_blocks=2,
        depths=[1, 1],
        hidden_sizes=[56, 120],
        layer_scale_init_value=0.5,
    ),
    "video-resnet": own(networks.video_resnet, 2, 3, 11, 70, 70),
    # U-Nets, and other networks that make images.
    "unet": own(networks.unet, 2, 3, 92, 76),
    "unet-3d": own(networks.unet_3d, 1, 1, 18, 30, 26),
    "diffusion-unet": Architecture(
        networks.DiffusionUNet, {"x": floats(3, 4, 38, 38), "steps": floats(3)}
    ),
    "feature-pyramid": own(networks.FeaturePyramid, 2, 3, 145, 161),
    "style-transfer": own(networks.style_transfer, 2, 3, 90, 106),
    "dcgan": own(networks.dcgan, 27, 100, 1, 1),
    # Speech.
    "whisper": hf(
        "WhisperForConditionalGeneration",
        {"input_features": floats(1, 80, 1150), "decoder_input_ids": integers(1, 27)},
        **_SEQ2SEQ,
        max_source_positions=575,
    ),
    "conformer": own(networks.conformer, 3, 80, 811),
    "wavenet": own(networks.WaveNet, 2, 1, 5003),
    "hifi-gan": hf(
        "SpeechT5HifiGan",
        {"spectrogram": floats(2, 331, 80)},
        upsample_initial_channel=112,
        upsample_rates=[4, 4],
        initializer_range=0.05,
        upsample_kernel_sizes=[8, 8],
        resblock_kernel_sizes=[3, 7],
        resblock_dilation_sizes=[[1], [3]],
    ),
    # Recurrent networks, and one on a graph.
    "lstm": Architecture(
        partial(networks.Tagger, nn.LSTM, bidirectional=True), {"ids": integers(53, 13)}
    ),
    "gru": Architecture(partial(networks.Tagger, nn.GRU, num_layers=2), {"ids": integers(53, 13)}),
    "unrolled-lstm": own(networks.UnrolledLstm, 45, 61, 232),
    "mamba": hf(
        "MambaForCausalLM", text(11, 13), hidden_size=264, num_hidden_layers=1, vocab_size=3001
    ),
    "graphsage": Architecture(
        networks.GraphSage, {"x": floats(5003, 100), "edges": integers(2, 30011, below=5003)}
    ),
}
