"""The MaxViT encoder of LKA and D-LKA."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers import group, to_first, to_last

HEAD_WIDTH = 32
Window = tuple[int, int]


class SqueezeExcite(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Conv2d(width, width // 16, 1)
        self.fc2 = nn.Conv2d(width // 16, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.fc2(F.silu(self.fc1(F.adaptive_avg_pool2d(x, 1)))).sigmoid()


class MBConv(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        hidden = 4 * inputs
        self.shortcut: nn.Module = nn.Identity()
        if stride == 2:
            expand = nn.Conv2d(inputs, width, 1, bias=False)
            self.shortcut = group(pool=nn.AvgPool2d(2), expand=expand)
        self.pre_norm = nn.BatchNorm2d(inputs)
        self.conv1_1x1 = nn.Conv2d(inputs, hidden, 1, bias=False)
        self.norm1 = nn.BatchNorm2d(hidden)
        self.conv2_kxk = nn.Conv2d(hidden, hidden, 3, stride, 1, groups=hidden, bias=False)
        self.norm2 = nn.BatchNorm2d(hidden)
        self.se = SqueezeExcite(hidden)
        self.conv3_1x1 = nn.Conv2d(hidden, width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y = F.silu(self.norm1(self.conv1_1x1(self.pre_norm(x))))
        y = F.silu(self.norm2(self.conv2_kxk(y)))
        return self.conv3_1x1(self.se(y)) + self.shortcut(x)


class PositionBias(nn.Module):
    def __init__(self, heads: int, window: Window) -> None:
        super().__init__()
        rows, columns = window
        self.tokens = rows * columns
        self.mlp = group(
            fc1=nn.Linear(2, 512),
            act=nn.ReLU(),
            drop=nn.Dropout(0.125),
            fc2=nn.Linear(512, heads, bias=False),  # The softmax would cancel a bias.
        )
        offsets = torch.cartesian_prod(*(torch.arange(1.0 - n, n) for n in window))
        row, column = torch.arange(self.tokens) // columns, torch.arange(self.tokens) % columns
        index = (row[:, None] - row + rows - 1) * (2 * columns - 1)
        index += column[:, None] - column + columns - 1
        self.register_buffer("phi", offsets.sign() * offsets.abs().log1p(), persistent=False)
        self.register_buffer("index", index.flatten(), persistent=False)

    def forward(self) -> Tensor:
        table = self.mlp(self.phi).T
        return table.index_select(1, self.index).view(1, -1, self.tokens, self.tokens)


class Attention(nn.Module):
    def __init__(self, width: int, window: Window) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.rel_pos = PositionBias(width // HEAD_WIDTH, window)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, 3, HEAD_WIDTH)).transpose(1, 2).unbind(3)
        x = F.scaled_dot_product_attention(q, k, v, self.rel_pos())
        return self.proj(x.transpose(1, 2).flatten(2))


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), 1e-6))

    def forward(self, x: Tensor, branch: Tensor) -> Tensor:
        return torch.addcmul(x, branch, self.gamma)


class Transformer(nn.Module):
    """Window or grid attention and an MLP, on a (batch, rows, columns, channels) map."""

    def __init__(self, width: int, window: Window, grid: bool) -> None:
        super().__init__()
        self.window, self.grid = window, grid
        self.norm1 = nn.LayerNorm(width, 1e-6)
        self.attn = Attention(width, window)
        self.ls1 = LayerScale(width)
        self.norm2 = nn.LayerNorm(width, 1e-6)
        self.mlp = group(
            fc1=nn.Linear(width, 4 * width), act=nn.GELU(), fc2=nn.Linear(4 * width, width)
        )
        self.ls2 = LayerScale(width)

    def forward(self, x: Tensor) -> Tensor:
        (b, h, w, c), (rows, columns) = x.shape, self.window
        y = self.norm1(x)
        if self.grid:
            y = y.view(b, rows, h // rows, columns, w // columns, c).permute(0, 2, 4, 1, 3, 5)
        else:
            y = y.view(b, h // rows, rows, w // columns, columns, c).transpose(2, 3)
        y = self.attn(y.reshape(-1, rows * columns, c)).view(y.shape)
        y = y.permute(0, 3, 1, 4, 2, 5) if self.grid else y.transpose(2, 3)
        x = self.ls1(x, y.reshape(x.shape))
        return self.ls2(x, self.mlp(self.norm2(x)))


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, window: Window) -> None:
        super().__init__()
        self.conv = MBConv(inputs, width, stride)
        self.attn_block = Transformer(width, window, grid=False)
        self.attn_grid = Transformer(width, window, grid=True)

    def forward(self, x: Tensor) -> Tensor:
        return to_first(self.attn_grid(self.attn_block(to_last(self.conv(x)))))


class MaxViT(nn.Module):
    def __init__(self, window: Window) -> None:
        super().__init__()
        self.stem = group(
            conv1=nn.Conv2d(3, 32, 3, 2, 1, bias=False),
            norm1=nn.BatchNorm2d(32),
            act=nn.SiLU(),
            conv2=nn.Conv2d(32, 64, 3, 1, 1, bias=False),
        )
        self.stages = nn.ModuleList()
        for inputs, width, depth in (64, 96, 2), (96, 192, 2), (192, 384, 5), (384, 768, 2):
            blocks = [Block(inputs, width, 2, window)]
            blocks += [Block(width, width, 1, window) for _ in range(depth - 1)]
            self.stages.append(group(blocks=nn.Sequential(*blocks)))
        self.norm = nn.LayerNorm(768, 1e-6)

    def forward(self, x: Tensor) -> list[Tensor]:
        """The four skips, each (batch, rows, columns, channels)."""
        x = self.stem(x.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last))
        skips = []
        for stage in self.stages:
            x = stage(x)
            skips.append(to_last(x))
        return [*skips[:-1], self.norm(skips[-1])]
