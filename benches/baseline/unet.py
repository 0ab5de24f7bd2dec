"""nnU-Net's plain U-Net in 2D and 3D."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from layers import InstanceNorm, group

Shape = Sequence[int]
CONV = {2: nn.Conv2d, 3: nn.Conv3d}
TRANSPOSED_CONV = {2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}


def block(inputs: int, outputs: int, kernel: Shape, stride: Shape | int = 1) -> nn.Module:
    padding = [k // 2 for k in kernel]
    # The norm would cancel a bias.
    conv = CONV[len(kernel)](inputs, outputs, kernel, stride, padding, bias=False)
    return group(conv=conv, norm=InstanceNorm(outputs), nonlin=nn.LeakyReLU(0.01, inplace=True))


def stage(inputs: int, outputs: int, kernel: Shape, stride: Shape | int = 1) -> nn.Module:
    blocks = block(inputs, outputs, kernel, stride), block(outputs, outputs, kernel)
    return group(convs=nn.Sequential(*blocks))


class UNet(nn.Module):
    def __init__(
        self,
        channels: int,
        classes: int,
        widths: Sequence[int],
        kernels: Sequence[Shape],
        strides: Sequence[Shape],
        deep_supervision: bool = False,
    ) -> None:
        super().__init__()
        dims = len(kernels[0])
        self.deep_supervision = deep_supervision
        self.encoder = nn.Module()
        self.encoder.stages = nn.ModuleList(
            nn.Sequential(stage(*arguments))
            for arguments in zip([channels, *widths], widths, kernels, strides)
        )
        self.decoder = nn.Module()
        self.decoder.transpconvs = nn.ModuleList()
        self.decoder.stages = nn.ModuleList()
        self.decoder.seg_layers = nn.ModuleDict()
        for j, level in enumerate(reversed(range(len(widths) - 1))):
            width, deeper, stride = widths[level], widths[level + 1], strides[level + 1]
            self.decoder.transpconvs.append(TRANSPOSED_CONV[dims](deeper, width, stride, stride))
            self.decoder.stages.append(stage(2 * width, width, kernels[level]))
            if deep_supervision or level == 0:
                self.decoder.seg_layers[str(j)] = CONV[dims](width, classes, 1)

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        """The logits, or with deep supervision all of them, finest first."""
        skips, outputs = [], []
        for down in self.encoder.stages:
            x = down(x)
            skips.append(x)
        for j, (up, convs) in enumerate(zip(self.decoder.transpconvs, self.decoder.stages)):
            x = convs(torch.cat([up(x), skips[-2 - j]], 1))
            if str(j) in self.decoder.seg_layers:
                outputs.append(self.decoder.seg_layers[str(j)](x))
        return outputs[::-1] if self.deep_supervision else outputs[0]


def isotropic_unet(channels: int, classes: int, size: Shape) -> UNet:
    """Up to six stages: all axes are halved for as long as each is even and at least 8."""
    dims, stages = len(size), 1
    while stages < 6 and all(n % 2**stages == 0 and n >> stages >= 4 for n in size):
        stages += 1
    if stages == 1:
        raise ValueError("the U-Net needs even sides of at least 8")
    widths = [min(32 << s, 512 if dims == 2 else 320) for s in range(stages)]
    strides = [(1,) * dims] + [(2,) * dims] * (stages - 1)
    return UNet(channels, classes, widths, [(3,) * dims] * stages, strides)
