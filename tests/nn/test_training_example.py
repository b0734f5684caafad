"""The example's loss falls as that of the same network does in torch, in float64."""

import runpy

import numpy as np
import torch
from support import EXAMPLES, tensors
from torch.nn import functional

from fusec import nn


def test_the_loss_follows_torch_s(target):
    example = runpy.run_path(str(EXAMPLES / "train.py"))
    trainer, rate = example["Trainer"](), example["DROPOUT"]
    weights = [each.requires_grad_() for each in tensors(*example["initial_weights"]())]
    first, gamma, beta, second, bias = weights
    optimizer, losses, skipped = torch.optim.AdamW(weights, example["RATE"]), [], 0
    for seed, (x, labels) in enumerate(example["batches"](60)):
        ours, overflowed = trainer.step(x, labels, seed)
        x, labels = tensors(x, labels)
        active = functional.layer_norm(x @ first, gamma.shape, gamma, beta).relu()
        mask = torch.from_numpy(nn.dropout(np.ones(active.shape), rate, seed)[1])
        theirs = functional.cross_entropy(active * mask / (1 - rate) @ second + bias, labels)
        losses.append((ours, theirs.item()))
        skipped += overflowed
        if not overflowed:
            optimizer.zero_grad()
            theirs.backward()
            torch.nn.utils.clip_grad_norm_(weights, example["CLIP"])
            optimizer.step()
    ours, theirs = np.array(losses).T
    np.testing.assert_allclose(ours, theirs, rtol=0.02)
    assert 0 < skipped < 10 and ours[-1] < ours[0] / 4
