"""Write each `training.safetensors` of libs/models/tests/oracles from the PyTorch baseline.

The authors' oracles are in evaluation mode. These add batch statistics, dropout and a batch of
several samples. Dropout takes the masks that Willis draws.
"""

import csv
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file
from torch import Tensor, nn

from cats_v2 import CATSv2
from fct import FCT
from lka import LKANet

ORACLES = Path(__file__).resolve().parents[2] / "libs/models/tests/oracles"
GAMMA = 0x9E3779B97F4A7C15


def mix(z: np.ndarray) -> np.ndarray:
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)


def stream(seed: int, count: int) -> np.ndarray:
    return mix(np.arange(1, count + 1, dtype=np.uint64) * np.uint64(GAMMA) + np.uint64(seed))


def formula(name: str, shape: Sequence[int], offset: float = 0, scale: float = 1) -> Tensor:
    seed = 0xCBF29CE484222325
    for byte in name.encode():
        seed = (seed ^ byte) * 0x100000001B3 % 2**64
    unit = (stream(seed, math.prod(shape)) >> 40) / 2.0**24
    return torch.from_numpy(offset + scale * (2 * unit - 1)).float().double().view(*shape)


def dropout_key(site: str, slot: int) -> int:
    """`Key::new(1).named(site).at(slot)` of libs/random."""
    key = np.zeros(1, np.uint64)
    for index in 1, len(site), *site.encode(), slot:
        key = mix(key ^ stream(index, 1))
    return int(key[0])


def drop(sites: Iterator[str], rate: float, x: Tensor) -> Tensor:
    site, samples = next(sites), x.movedim(1, -1) if x.ndim == 4 else x[None]
    bits = [stream(dropout_key(site, slot), s.numel()) for slot, s in enumerate(samples)]
    kept = torch.from_numpy((np.stack(bits) >> 11) / 2.0**53 >= rate).view(samples.shape)
    y = samples * kept / (1 - rate)
    return y.movedim(-1, 1) if x.ndim == 4 else y[0]


def write(folder: str, network: nn.Module, input_shape: Sequence[int]) -> None:
    state = network.double().train().state_dict()
    with open(ORACLES / folder / "tensors.tsv", newline="") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            if (tensor := state.get(row["name"])) is not None:
                offset, scale = float(row["offset"]), float(row["scale"])
                tensor.copy_(formula(row["name"], tensor.shape, offset, scale))
    for name, module in network.named_modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            module.momentum = 1.0  # The running statistics become this batch's.
        if isinstance(module, nn.Dropout):
            # FCT's transformer uses one module in four places.
            places = ("focus1", "focus2", "focus3", "focus_out") if ".trans." in name else ()
            sites = [name.replace("drop", f"{place}.drop") for place in places] or [name]
            module.forward = partial(drop, itertools.cycle(sites), module.p)

    logits = network(formula("input", input_shape))
    (logits * formula("probe", logits.shape)).mean().backward()
    # Willis passes statistics with the gradient, summed over the samples.
    found = {name: parameter.grad for name, parameter in network.named_parameters()}
    found |= {name: len(logits) * b for name, b in network.named_buffers() if "running" in name}
    results = {"stage.logits": logits.flatten()[:: max(1, logits.numel() // 2048) | 1]}
    for name, values in found.items():
        if values.norm() > 1e-12:  # A batch norm cancels the biases before it.
            results[f"grad_norm.{name}"] = values.norm()[None]
            results[f"grad_dot.{name}"] = (values * formula(f"probe.{name}", values.shape)).sum()[
                None
            ]
    arrays = {
        name: tensor.detach().float().contiguous().numpy() for name, tensor in results.items()
    }
    save_file(arrays, ORACLES / folder / "training.safetensors")


def main() -> None:
    # At 32 bits a ReLU can fall the other way. On a small map that moves gradients by percents, so
    # these inputs are ones where it happens on none of the deepest. FCT's has no value within 1e-6 of
    # a kink below its finest level, so that this holds however a processor rounds.
    write("fct", FCT(1, 2, 96), (2, 1, 32, 96))
    write("lka", LKANet(2, (64, 96)), (3, 1, 64, 96))
    write("d-lka", LKANet(2, (96, 64), "grid-sample"), (3, 1, 96, 64))
    write("cats-v2", CATSv2(2, 3, (64, 32, 64)), (2, 2, 64, 32, 64))


if __name__ == "__main__":
    main()
