"""LKA Net and D-LKA Net.

Decoder maps are (batch, rows, columns, channels).
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

from layers import Expand, Pointwise, depthwise, group, to_first, to_last
from maxvit import MaxViT

# Two ways to compute the same deformable layer; either one turns LKA into D-LKA.
Deform = Literal["torchvision", "grid-sample"]


class DeformableDepthwise(nn.Module):
    def __init__(self, width: int, kernel: int, dilation: int = 1, *, deform: Deform) -> None:
        super().__init__()
        self.deform = deform
        self.geometry = {"padding": dilation * (kernel // 2), "dilation": dilation}
        self.offset_net = nn.Conv2d(width, 2 * kernel**2, kernel, **self.geometry)
        nn.init.xavier_uniform_(self.offset_net.weight)  # The offsets decide the memory traffic.
        nn.init.zeros_(self.offset_net.bias)
        self.deform_conv = nn.Conv2d(width, width, kernel, groups=width, bias=False)
        steps = dilation * (torch.arange(kernel) - kernel // 2)
        self.register_buffer("taps", torch.cartesian_prod(steps, steps), persistent=False)

    def sample(self, x: Tensor, offsets: Tensor) -> Tensor:
        _, c, h, w = x.shape
        shifts = offsets.unflatten(1, (-1, 2)) + self.taps[..., None, None]
        rows = shifts[:, :, 0] + torch.arange(h, device=x.device)[:, None]
        columns = shifts[:, :, 1] + torch.arange(w, device=x.device)
        grid = torch.stack([(2 * columns + 1) / w - 1, (2 * rows + 1) / h - 1], -1)
        samples = F.grid_sample(x, grid.flatten(2, 3), align_corners=False)
        return (samples * self.deform_conv.weight.view(c, -1, 1)).sum(2).view(x.shape)

    def forward(self, x: Tensor) -> Tensor:
        # Sampling stays in float32: bfloat16 is too coarse for positions.
        offsets = self.offset_net(to_first(x)).float().contiguous()
        y = to_first(x).float().contiguous()
        if self.deform == "torchvision":
            y = deform_conv2d(y, offsets, self.deform_conv.weight, **self.geometry)
        else:
            y = self.sample(y, offsets)
        return to_last(y).to(x.dtype).contiguous()


class LargeKernelAttention(nn.Module):
    def __init__(self, width: int, deform: Deform | None) -> None:
        super().__init__()
        conv = partial(DeformableDepthwise, deform=deform) if deform else depthwise
        self.proj_1 = Pointwise(width, width)
        self.spatial_gating_unit = group(
            conv0=conv(width, 5), conv_spatial=conv(width, 7, 3), conv1=Pointwise(width, width)
        )
        self.proj_2 = Pointwise(width, width)

    def forward(self, x: Tensor) -> Tensor:
        u = F.gelu(self.proj_1(x))
        return self.proj_2(u * self.spatial_gating_unit(u)) + x


class Block(nn.Module):
    def __init__(self, width: int, deform: Deform | None) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = LargeKernelAttention(width, deform)
        self.layer_scale_1 = nn.Parameter(torch.full((width,), 0.01))
        self.norm2 = nn.LayerNorm(width)
        self.mlp = group(
            fc1=Pointwise(width, 4 * width),
            dwconv=group(dwconv=depthwise(4 * width, 3)),
            act=nn.GELU(),
            fc2=Pointwise(4 * width, width),
        )
        self.layer_scale_2 = nn.Parameter(torch.full((width,), 0.01))

    def forward(self, x: Tensor) -> Tensor:
        x = torch.addcmul(x, self.attn(self.norm1(x)), self.layer_scale_1)
        return torch.addcmul(x, self.mlp(self.norm2(x)), self.layer_scale_2)


class DecoderLevel(nn.Module):
    def __init__(
        self, width: int, deform: Deform | None, shared_block: bool, classes: int | None = None
    ) -> None:
        super().__init__()
        self.x1_linear = nn.Linear(width, width)
        self.layer_lka_1 = Block(width, deform)
        self.layer_lka_2 = None if shared_block else Block(width, deform)
        self.layer_up = Expand(width, 4 if classes else 2)
        self.last_layer = Pointwise(width, classes) if classes else None

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        second = self.layer_lka_1 if self.layer_lka_2 is None else self.layer_lka_2
        x = second(self.layer_lka_1(self.x1_linear(x) + skip))
        return self.layer_up(x, self.last_layer)


class LKANet(nn.Module):
    """`deform` gives D-LKA; `shared_block` runs one block twice at each decoder level."""

    def __init__(
        self,
        classes: int,
        size: Sequence[int] = (224, 224),
        deform: Deform | None = None,
        shared_block: bool = False,
    ) -> None:
        super().__init__()
        rows, columns = (7 if n % 224 == 0 else n // 32 for n in size)
        self.backbone = group(backbone=MaxViT((rows, columns)))
        self.decoder_3 = group(layer_up=Expand(768, 2))
        self.decoder_2 = DecoderLevel(384, deform, shared_block)
        self.decoder_1 = DecoderLevel(192, deform, shared_block)
        self.decoder_0 = DecoderLevel(96, deform, shared_block, classes)

    def forward(self, x: Tensor) -> Tensor:
        e0, e1, e2, e3 = self.backbone(x)
        x = self.decoder_2(self.decoder_3(e3), e2)
        return to_first(self.decoder_0(self.decoder_1(x, e1), e0))
