"""Whole models of well-known sizes, with random weights, for `zoo.py --models`."""

from zoo_models import hf, images, text


def _bert(inputs, layers, width, heads):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": heads}
    return hf("BertModel", inputs, num_hidden_layers=layers, **sizes)


MODELS = {
    "minilm": _bert(text(7, 101, is_padded=True), 6, 384, 12),
    "bert-small": _bert(text(3, 195, is_padded=True), 4, 512, 8),
    "resnet-50": hf("ResNetForImageClassification", images(2, 224), num_labels=1000),
}
