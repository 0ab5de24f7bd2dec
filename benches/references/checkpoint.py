"""Write tests/checkpoints/unet.pth: a tiny U-Net, saved the way training scripts save theirs."""

from pathlib import Path

import numpy as np
import torch

from unet import UNet


def main() -> None:
    network = UNet(1, 3, [2, 4], [(3, 3)] * 2, [(1, 1), (2, 2)])
    # Every value tells its place in PyTorch's layout, and is exact in 16 bits.
    weights = {
        f"module.{name}": (torch.arange(tensor.numel()) / 256).view(tensor.shape).half()
        for name, tensor in network.state_dict().items()
    }
    checkpoint = {"network_weights": weights, "current_epoch": 7, "_best_ema": np.float64(0.5)}
    torch.save(checkpoint, Path(__file__).resolve().parents[2] / "tests/checkpoints/unet.pth")


if __name__ == "__main__":
    main()
