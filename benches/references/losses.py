"""Print the losses that the tests of libs/engine/src/loss.rs expect."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from bench import segmentation_loss


def logits(*size: int) -> Tensor:
    values = 3 * torch.arange(2 * math.prod(size) * 3, dtype=torch.float64).sin()
    return values.view(2, *size, 3).movedim(-1, 1)


def labels(*size: int) -> Tensor:
    """The first sample lacks class 2."""
    i = torch.arange(2 * math.prod(size))
    return (i * i // 7 % (2 + i // math.prod(size))).view(2, *size)


def cats_loss(x: Tensor, y: Tensor) -> Tensor:
    p, g = x.softmax(1).flatten(2), F.one_hot(y, 3).movedim(-1, 1).flatten(2)
    dice = (2 * (p * g).sum(2) + 1e-5) / (p.sum(2) + g.sum(2) + 1e-5)
    return 1 - dice.mean() + F.cross_entropy(x, y)


def main() -> None:
    y = labels(32, 32)
    finest = segmentation_loss(logits(32, 32), y)
    print(finest.item())
    print((2 / 3 * finest + 1 / 3 * segmentation_loss(logits(16, 16), y[:, 1::2, 1::2])).item())
    heads = (1, 0.57), (2, 0.29), (4, 0.14)
    print(
        sum(w * F.cross_entropy(logits(32 // f, 32 // f), y[:, ::f, ::f]).item() for f, w in heads)
    )
    print(cats_loss(logits(8, 8, 16), labels(8, 8, 16)).item())


if __name__ == "__main__":
    main()
