"""Small configurations of real architectures, against eager in float64."""

import copy
import re

import pytest
import torch
import transformers as hf
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_support import compiled, state_of


def _images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([1, 0, 3, 4])}


def _text():
    ids = torch.randint(0, 50, (2, 12))
    mask = (torch.arange(12) < torch.tensor([[12], [9]])).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}


def resnet(kind):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    config = hf.ResNetConfig(layer_type=kind, num_labels=5, **sizes)
    return hf.ResNetForImageClassification(config), _images()


def mobilenet():
    config = hf.MobileNetV2Config(depth_multiplier=0.25, classifier_dropout_prob=0, num_labels=5)
    model = hf.MobileNetV2ForImageClassification(config)
    body = model.mobilenet_v2
    body.layer, body.conv_1x1 = body.layer[:2], torch.nn.Identity()
    model.classifier = torch.nn.Linear(8, 5)
    return model, _images()


def bert():
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return hf.BertForMaskedLM(hf.BertConfig(num_attention_heads=2, **sizes, **rates)), _text()


def gpt2():
    sizes = {"vocab_size": 50, "n_embd": 32, "n_layer": 1, "n_head": 2}
    rates = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False, **sizes, **rates)), _text()


def _step(model, run, feeds):
    result = run(**feeds)
    result.loss.backward()
    return tree_leaves([result.logits, result.loss, state_of(model)])


def check_step(model, feeds, **options):
    """A tensor's error may be a few times eager's own, or a few roundings of its largest value."""
    eager, wide = copy.deepcopy(model), copy.deepcopy(model).double()
    widened = tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, feeds
    )
    steps = _step(model, compiled(model, **options), feeds), _step(eager, eager, feeds)
    for ours, theirs, exact in zip(*steps, _step(wide, wide, widened), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        allowed = 4 * (theirs - exact).abs().max() + 1e-5 * exact.abs().max()
        assert (ours - exact).abs().max() <= allowed


@pytest.mark.parametrize("make", [mobilenet, bert, gpt2])
def test_a_training_step_matches_eager(make):
    check_step(*make())


@pytest.mark.parametrize(("kind", "products"), [("basic", "fusec"), ("bottleneck", "torch")])
def test_resnet_fuses_every_residual_block(kind, products, capsys):
    check_step(*resnet(kind), explain=True, products=products)
    titles = "".join(re.findall(r"^kernel \d+ (\(.*\))$", capsys.readouterr().out, re.MULTILINE))
    assert len(re.findall(r"fused\.bn_add_relu\b", titles)) >= 2
    assert len(re.findall(r"fused\.bn_add_relu_grad\b", titles)) >= 2
