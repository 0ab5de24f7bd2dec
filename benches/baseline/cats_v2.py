"""CATS v2. Swin maps are (batch, D, H, W, channels)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers import InstanceNorm, group, to_first, to_last

Shape = Sequence[int]
# Each slot's offset in its 2x2x2 cell. The two repeats are part of the model.
MERGE_SLOTS = (0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 0, 1), (0, 1, 0), (0, 0, 1), (1, 1, 1)


def conv_layer(inputs: int, width: int, batch_norm: bool) -> nn.Module:
    if batch_norm:
        adn = group(N=nn.BatchNorm3d(width), A=nn.ReLU(inplace=True))
    else:
        adn = group(N=InstanceNorm(width), A=nn.LeakyReLU(0.1, inplace=True))
    # An instance norm would cancel a bias.
    return group(conv=nn.Conv3d(inputs, width, 3, padding=1, bias=batch_norm), adn=adn)


class ResidualUnit(nn.Module):
    def __init__(self, inputs: int, width: int, batch_norm: bool = False) -> None:
        super().__init__()
        self.conv = group(
            unit0=conv_layer(inputs, width, batch_norm), unit1=conv_layer(width, width, batch_norm)
        )
        self.residual = nn.Identity() if inputs == width else nn.Conv3d(inputs, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x) + self.residual(x)


class UpCat(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.upsample = group(deconv=nn.ConvTranspose3d(inputs, width, 2, 2))
        self.convs = ResidualUnit(2 * width, width)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.convs(torch.cat([skip, self.upsample(x)], 1))


def to_windows(x: Tensor, window: Shape) -> Tensor:
    """(batch, D, H, W, channels) to (batch, windows, tokens, channels)."""
    (b, d, h, w, c), (p, q, r) = x.shape, window
    x = x.reshape(b, d // p, p, h // q, q, w // r, r, c).permute(0, 1, 3, 5, 2, 4, 6, 7)
    return x.reshape(b, -1, p * q * r, c)


def from_windows(x: Tensor, window: Shape, grid: Shape) -> Tensor:
    (b, _, _, c), (d, h, w), (p, q, r) = x.shape, grid, window
    x = x.view(b, d // p, h // q, w // r, p, q, r, c).permute(0, 1, 4, 2, 5, 3, 6, 7)
    return x.reshape(b, d, h, w, c)


def shift_mask(grid: Shape, window: Shape, shift: Shape) -> Tensor:
    """(windows, tokens, tokens), as int8 to keep it small."""
    d, h, w = (torch.arange(n) >= n - s for n, s in zip(grid, shift))
    flags = to_windows((4 * d[:, None, None] + 2 * h[:, None] + w)[None, ..., None], window)[0]
    return (flags != flags.mT).to(torch.int8).mul(-100)


class WindowAttention(nn.Module):
    def __init__(self, width: int, heads: int, tokens: int) -> None:
        super().__init__()
        self.heads = heads
        self.relative_position_bias_table = nn.Parameter(0.02 * torch.randn(13**3, heads))
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        t = torch.arange(tokens)  # Decoded as a 7x7x7 window, whatever the real one.
        code = 169 * (t // 49) + 13 * (t // 7 % 7) + t % 7
        index = code[:, None] - code + 6 * (169 + 13 + 1)
        self.register_buffer("index", index.flatten(), persistent=False)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        b, windows, n, _ = x.shape
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1)).transpose(2, 4)
        bias = self.relative_position_bias_table.T.index_select(1, self.index)
        bias = bias.view(1, -1, n, n).to(qkv.dtype)
        if mask is None:
            qkv = qkv.flatten(0, 1)
        else:  # Windows count as heads, so that the mask need not be copied for each sample.
            qkv = qkv.flatten(1, 2)
            bias = (bias + mask[:, None]).view(1, -1, n, n)
        y = F.scaled_dot_product_attention(*qkv.unbind(2), bias)
        return self.proj(y.reshape(b, windows, self.heads, n, -1).transpose(2, 3).flatten(3))


class SwinBlock(nn.Module):
    def __init__(self, width: int, heads: int, grid: Shape, shifted: bool) -> None:
        super().__init__()
        self.window = tuple(min(7, n) for n in grid)
        self.shift = tuple(3 if shifted and n > 7 else 0 for n in grid)
        self.padded = tuple(n + -n % w for n, w in zip(grid, self.window))
        self.norm1 = nn.LayerNorm(width)
        self.attn = WindowAttention(width, heads, math.prod(self.window))
        self.norm2 = nn.LayerNorm(width)
        self.mlp = group(
            linear1=nn.Linear(width, 4 * width), act=nn.GELU(), linear2=nn.Linear(4 * width, width)
        )
        mask = shift_mask(self.padded, self.window, self.shift) if any(self.shift) else None
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        (_, d, h, w, _), (pd, ph, pw) = x.shape, self.padded
        y = F.pad(self.norm1(x), (0, 0, 0, pw - w, 0, ph - h, 0, pd - d))
        if self.mask is not None:
            y = y.roll([-s for s in self.shift], (1, 2, 3))
        y = from_windows(self.attn(to_windows(y, self.window), self.mask), self.window, self.padded)
        if self.mask is not None:
            y = y.roll(self.shift, (1, 2, 3))
        x = x + y[:, :d, :h, :w]
        return x + self.mlp(self.norm2(x))


class PatchMerging(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(8 * width)
        self.reduction = nn.Linear(8 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        b, d, h, w, _ = x.shape
        cell = to_windows(x, (2, 2, 2)).unbind(2)
        x = torch.cat([cell[4 * i + 2 * j + k] for i, j, k in MERGE_SLOTS], -1)
        return self.reduction(self.norm(x)).view(b, d // 2, h // 2, w // 2, -1)


class Swin(nn.Module):
    def __init__(self, channels: int, base: int, size: Shape) -> None:
        super().__init__()
        self.patch_embed = group(proj=nn.Conv3d(channels, base, 2, 2))
        for s in range(4):
            width, heads, grid = base << s, 3 << s, [n >> (s + 1) for n in size]
            blocks = (SwinBlock(width, heads, grid, shifted) for shifted in (False, True))
            stage = group(blocks=nn.Sequential(*blocks), downsample=PatchMerging(width))
            self.add_module(f"layers{s + 1}", nn.Sequential(stage))

    def forward(self, x: Tensor) -> list[Tensor]:
        """T0 to T4, normalised, channels first."""
        maps = [to_last(self.patch_embed(x)).contiguous()]
        for stage in self.layers1, self.layers2, self.layers3, self.layers4:
            maps.append(stage(maps[-1]))
        return [to_first(F.layer_norm(t, t.shape[-1:])) for t in maps]


class CATSv2(nn.Module):
    """The masks are built once, so `size` is the only input size."""

    def __init__(self, channels: int, classes: int, size: Shape, base: int = 48) -> None:
        super().__init__()
        if math.prod(size) == 32**3:
            raise ValueError("32x32x32 leaves one voxel for the deepest instance norm")
        self.swinViT = Swin(channels, base, size)
        self.conv_0 = ResidualUnit(channels, base)
        for n, fusion in enumerate(("first", "second", "third", "fourth", "bottom")):
            finer, width = max(base, (base << n) // 2), base << n
            down = group(pool=nn.MaxPool3d(2), convs=ResidualUnit(finer, width))
            self.add_module(f"down_{n + 1}", down)
            self.add_module(f"{fusion}_conv", ResidualUnit(width, width, batch_norm=True))
            self.add_module(f"upcat_{n + 1}", UpCat(width, finer))
        self.final_conv = nn.Conv3d(base, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        t0, t1, t2, t3, t4 = self.swinViT(x)
        x0 = self.conv_0(x)
        x1 = self.down_1(x0)
        x2 = self.down_2(x1)
        x3 = self.down_3(x2)
        x4 = self.down_4(x3)
        y = self.down_5(x4) + self.bottom_conv(t4)
        y = self.upcat_5(y, x4 + self.fourth_conv(t3))
        y = self.upcat_4(y, x3 + self.third_conv(t2))
        y = self.upcat_3(y, x2 + self.second_conv(t1))
        y = self.upcat_2(y, x1 + self.first_conv(t0))
        return self.final_conv(self.upcat_1(y, x0))
