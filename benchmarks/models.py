"""Published models as ONNX files, and inputs for them.

    python benchmarks/models.py [NAME ...]

downloads or exports them, once, into `FUSEC_MODELS_DIR` (by default ~/.cache/fusec-models).
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np


def _sentences(batch, length):
    """Returns token ids and a mask. Each row has a little more padding than the one before."""
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    mask = np.arange(length) < np.maximum(length - np.arange(batch)[:, None], 1)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def _sentence_pairs(batch, length):
    return _sentences(batch, length) | {"token_type_ids": np.zeros((batch, length), np.int64)}


def _images(batch, length):
    generator = np.random.default_rng(0)
    return {"pixel_values": generator.standard_normal((batch, 3, 224, 224), np.float32)}


def _phonemes(batch, length):
    """Returns piper's inputs, with the noise turned off so that runtimes can be compared."""
    ids = np.random.default_rng(length).integers(14, 60, (batch, length))
    ids[:, 1::2], ids[:, 0], ids[:, -1] = 0, 1, 2
    return {"input": ids, "input_lengths": np.full(batch, length), "scales": np.float32([0, 1, 0])}


def _styled_phonemes(batch, length):
    """Returns Kokoro's inputs, in a random voice. It takes one sentence at a time."""
    generator = np.random.default_rng(length)
    ids = np.pad(generator.integers(43, 69, (1, length - 2)), [(0, 0), (1, 1)])
    style = generator.standard_normal((1, 256), np.float32) / 10
    return {"input_ids": ids, "style": style, "speed": np.float32([1])}


def _download(repository, name, path):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, name), path)


def export(model, feeds, output, path, dynamo=False, **options):
    """Writes one output of a transformers model. Batches, and lengths of text, stay symbolic."""
    import torch

    class OneOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return self.model(**dict(zip(feeds, inputs, strict=True)), **options)[output]

    axes = {
        name: {0: "batch", 1: "length"} if x.ndim == 2 else {0: "batch"}
        for name, x in feeds.items()
    }
    torch.onnx.export(
        OneOutput().eval(),
        tuple(map(torch.from_numpy, feeds.values())),
        path,
        input_names=list(feeds),
        output_names=[output],
        dynamo=dynamo,
        verbose=False,
        **({"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes}),
    )


def _resnet(path, dynamo=False):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    export(model, _images(2, 0), "logits", path, dynamo)


def _bert(path):
    """Writes a BERT with random weights, whose sizes are not MiniLM's."""
    import torch
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 640, "intermediate_size": 2080, "num_attention_heads": 10}
    model = BertModel(BertConfig(num_hidden_layers=3, **sizes), add_pooling_layer=False)
    export(model, _sentence_pairs(2, 9), "last_hidden_state", path)


def _mobilenet(path):
    """Writes a MobileNetV2 with random weights, and the statistics of one batch in its norms."""
    import torch
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    model = MobileNetV2ForImageClassification(MobileNetV2Config(tf_padding=False, num_labels=1000))
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.momentum = 1
        # Without a bias, random layers amplify any error, so that int8 would give only noise.
        torch.nn.init.uniform_(norm.bias, 0.5, 2.5)
    with torch.no_grad():
        model.train()(torch.from_numpy(_images(4, 0)["pixel_values"]))
    export(model, _images(2, 0), "logits", path)


def _gpt2(path, dynamo=False):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    export(model, _sentences(2, 9), "logits", path, dynamo, use_cache=False)


@dataclass(frozen=True)
class Model:
    write: Callable[[Path], None]
    feeds: Callable[[int, int], dict[str, np.ndarray]]
    """A function from a batch size and a sequence length, which images ignore, to the feeds."""
    tolerance: float | None = 1e-4
    """The share of the largest result by which two runtimes may differ."""


_PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
_minilm = partial(_download, "Xenova/all-MiniLM-L6-v2")
MODELS = {
    "minilm": Model(partial(_minilm, "onnx/model.onnx"), _sentence_pairs),
    "minilm-quantized": Model(partial(_minilm, "onnx/model_quantized.onnx"), _sentence_pairs),
    "resnet-50": Model(_resnet, _images),
    "bert-small": Model(_bert, _sentence_pairs),
    "mobilenet": Model(_mobilenet, _images),
    "distilgpt2": Model(_gpt2, _sentences),
    "resnet-50-dynamo": Model(partial(_resnet, dynamo=True), _images),
    "distilgpt2-dynamo": Model(partial(_gpt2, dynamo=True), _sentences),
    # onnxruntime's own modes differ by 1e-4 on piper, and by a third on Kokoro's waveform.
    "piper": Model(partial(_download, "rhasspy/piper-voices", _PIPER_VOICE), _phonemes, 3e-4),
    "kokoro": Model(partial(_download, _KOKORO, "onnx/model.onnx"), _styled_phonemes, None),
}


def cache_folder():
    return Path(os.environ.get("FUSEC_MODELS_DIR", "~/.cache/fusec-models")).expanduser()


def cached(name, write):
    """Returns a model's path, after calling `write` with a path if the model is not there yet.

    A model has a folder of its own, for any external data, which appears whole or not at all.
    """
    cache = cache_folder()
    if not (cache / name).exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            (folder := Path(scratch, name)).mkdir()
            write(folder / "model.onnx")
            folder.rename(cache / name)
    return cache / name / "model.onnx"


def model_path(name):
    return cached(name, MODELS[name].write)


def feeds(name, batch, length):
    return MODELS[name].feeds(batch, length)


if __name__ == "__main__":
    for each in sys.argv[1:] or MODELS:
        print(model_path(each))
