"""Fine-tunes pretrained ResNet-50 for a few steps, in fusec and in eager, and compares the losses.

It needs the `torch` extra and transformers, and downloads microsoft/resnet-50. The task is to tell
upright stripes from level ones.
"""

import copy

import torch
from transformers import AutoModelForImageClassification

STEPS, BATCH, SIDE = 6, 8, 96


def stripes():
    labels = torch.arange(BATCH) % 2
    waves = (torch.arange(SIDE) * (0.2 + torch.rand(BATCH, 1, 1, 1))).sin().expand(-1, 3, SIDE, -1)
    images = torch.where(labels.view(-1, 1, 1, 1) == 0, waves, waves.mT)
    return {"pixel_values": images + 0.3 * torch.randn(images.shape), "labels": labels}


def losses(model, run, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
    for batch in batches:
        optimizer.zero_grad()
        loss = run(**batch).loss
        loss.backward()
        optimizer.step()
        yield loss.item()


def main():
    torch.manual_seed(0)
    eager = AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50", num_labels=2, ignore_mismatched_sizes=True
    ).train()
    model, batches = copy.deepcopy(eager), [stripes() for _ in range(STEPS)]
    ours = losses(model, torch.compile(model, backend="fusec"), batches)
    for step, (loss, expected) in enumerate(zip(ours, losses(eager, eager, batches), strict=True)):
        print(f"step {step}: fusec {loss:.5f}, eager {expected:.5f}")
        assert abs(loss - expected) <= 0.01 * expected


if __name__ == "__main__":
    main()
