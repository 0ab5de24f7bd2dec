"""The Fully Convolutional Transformer."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers import to_first, to_last

HEADS = 2


def conv3(inputs: int, outputs: int, dilation: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=dilation, dilation=dilation)


def upsample(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return to_first(super().forward(to_last(x)))


class Transformer(nn.Module):
    def __init__(self, width: int, dilations: Sequence[int]) -> None:
        super().__init__()
        for t, stride, padding in ("q", 1, 1), ("k", 2, 0), ("v", 2, 0):
            depthwise = nn.Conv2d(width, width, 3, stride, padding, groups=width, bias=False)
            bias = t != "k"  # The softmax would cancel the key biases.
            self.add_module(f"{t}_dw", depthwise)
            self.add_module(f"{t}_norm", nn.LayerNorm(width, 1e-3, bias=bias))
            self.add_module(f"{t}_proj", nn.Linear(width, HEADS * width, bias=bias))
        self.out_proj = nn.Linear(HEADS * width, width)
        self.conv = conv3(width, width)
        self.norm = ChannelNorm(width)
        self.dilations = tuple(dilations)
        for d in dilations:
            self.add_module(f"focus{d}", conv3(width, width, d))
        self.focus_out = conv3(width, width)
        self.drop = nn.Dropout(0.1)

    def attention(self, x: Tensor) -> Tensor:
        b, _, h, w = x.shape
        padded = F.pad(x, (w % 2, 1, h % 2, 1))
        q = self.q_proj(self.q_norm(to_last(self.q_dw(x))))
        k = self.k_proj(self.k_norm(to_last(self.k_dw(padded))))
        v = self.v_proj(self.v_norm(to_last(self.v_dw(padded))))
        q, k, v = (t.flatten(1, 2).unflatten(-1, (HEADS, -1)).transpose(1, 2) for t in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v)
        return to_first(self.out_proj(y.transpose(1, 2).reshape(b, h, w, -1)))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.conv(self.attention(x)).relu_()
        y = self.norm(x)
        first, *rest = (self.drop(F.gelu(getattr(self, f"focus{d}")(y))) for d in self.dilations)
        return x + self.drop(F.gelu(self.focus_out(sum(rest, first))))


class Block(nn.Module):
    """The parts common to all nine blocks."""

    def __init__(self, norm: nn.Module, inputs: int, width: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.norm = norm
        self.conv1 = conv3(inputs, width)
        self.conv2 = conv3(width, width)
        self.drop = nn.Dropout(0.3)
        self.trans = Transformer(width, dilations)

    def body(self, x: Tensor) -> Tensor:
        return self.drop(self.conv2(self.conv1(x).relu_()).relu_())


class DownBlock(Block):
    def forward(self, x: Tensor) -> Tensor:
        return self.trans(F.max_pool2d(self.body(self.norm(x)), 2))


class PyramidBlock(Block):
    def __init__(self, channels: int, inputs: int, width: int, dilations: Sequence[int]) -> None:
        super().__init__(ChannelNorm(inputs), 2 * inputs, width, dilations)
        self.pyramid = conv3(channels, inputs)

    def forward(self, x: Tensor, image: Tensor) -> Tensor:
        x = torch.cat([self.pyramid(image).relu_(), self.norm(x)], 1)
        return self.trans(F.max_pool2d(self.body(x), 2))


class UpBlock(Block):
    def __init__(self, inputs: int, skip: int, width: int, dilations: Sequence[int]) -> None:
        super().__init__(ChannelNorm(inputs), skip + width, width, dilations)
        self.up = nn.Conv2d(inputs, width, 2)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = self.up(F.pad(upsample(self.norm(x)), (0, 1, 0, 1))).relu_()
        return self.trans(self.body(torch.cat([skip, x], 1)))


class Head(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.norm = ChannelNorm(width)
        self.conv1 = conv3(width, width)
        self.conv2 = conv3(width, width)
        self.out = nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = upsample(self.norm(x))  # The two commute, and this order is cheaper.
        return self.out(self.conv2(self.conv1(x).relu_()).relu_())


class FCT(nn.Module):
    def __init__(
        self,
        channels: int,
        classes: int,
        columns: int,
        widths: Sequence[int] = (32, 64, 128, 256, 512, 256, 128, 64, 32),
        dilations: Sequence[int] = (1, 2, 3),
        deep_supervision: bool = False,
    ) -> None:
        super().__init__()
        c1, c2, c3, c4, c5, c6, c7, c8, c9 = widths
        self.deep_supervision = deep_supervision
        self.block1 = DownBlock(nn.LayerNorm(columns), 1, c1, dilations)
        self.block2 = PyramidBlock(channels, c1, c2, dilations)
        self.block3 = PyramidBlock(channels, c2, c3, dilations)
        self.block4 = PyramidBlock(channels, c3, c4, dilations)
        self.block5 = DownBlock(ChannelNorm(c4), c4, c5, dilations)
        self.block6 = UpBlock(c5, c4, c6, dilations)
        self.block7 = UpBlock(c6, c3, c7, dilations)
        self.block8 = UpBlock(c7, c2, c8, dilations)
        self.block9 = UpBlock(c8, c1, c9, dilations)
        self.head9 = Head(c9, classes)
        if deep_supervision:
            self.head8 = Head(c8, classes)
            self.head7 = Head(c7, classes)

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        """The logits, or with deep supervision all of them, finest first."""
        b1 = self.block1(x[:, -1:])
        b2 = self.block2(b1, F.avg_pool2d(x, 2))
        b3 = self.block3(b2, F.avg_pool2d(x, 4))
        b4 = self.block4(b3, F.avg_pool2d(x, 8))
        b7 = self.block7(self.block6(self.block5(b4), b4), b3)
        b8 = self.block8(b7, b2)
        logits = self.head9(self.block9(b8, b1))
        return [logits, self.head8(b8), self.head7(b7)] if self.deep_supervision else logits
