"""DAE-Former. Maps are (batch, rows, columns, channels)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers import ConvLast, Expand, Pointwise, depthwise, group, to_first, to_last


def efficient_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    context = k.flatten(1, 2).mT.softmax(-1) @ v.flatten(1, 2)
    return (q.flatten(1, 2).softmax(-1) @ context).view_as(v)


class SpatialAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.queries = Pointwise(width, width)
        self.keys = Pointwise(width, width, bias=False)  # The softmax would cancel a bias.
        self.values = Pointwise(width, width)
        self.reprojection = Pointwise(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.reprojection(efficient_attention(self.queries(x), self.keys(x), self.values(x)))


class ChannelAttention(nn.Module):
    def __init__(self, width: int, heads: int = 8) -> None:
        super().__init__()
        self.heads = heads
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).flatten(1, 2).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 4, 1).contiguous().unbind()  # batch, head, channel, token
        # Dividing the small score matrix is cheaper than normalising q and k.
        q_norm, k_norm = (t.norm(dim=-1, keepdim=True).clamp_min(1e-12) for t in (q, k))
        scores = (q @ k.mT) * (self.temperature / (q_norm * k_norm.mT))
        return self.proj((scores.softmax(-1) @ v).flatten(1, 2).mT.reshape(x.shape))


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.dwconv = group(dwconv=depthwise(hidden, 3))
        self.norm1 = nn.LayerNorm(hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.fc1(x)
        return self.fc2(F.gelu(self.norm1(self.dwconv(x) + x)))


class DualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width), SpatialAttention(width)
        self.norm2, self.mlp1 = nn.LayerNorm(width), FeedForward(width, 4 * width)
        self.norm3, self.channel_attn = nn.LayerNorm(width), ChannelAttention(width)
        self.norm4, self.mlp2 = nn.LayerNorm(width), FeedForward(width, 4 * width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        x = x + self.mlp1(self.norm2(x))
        x = x + self.channel_attn(self.norm3(x))
        return x + self.mlp2(self.norm4(x))


class SkipFusion(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = group(reprojection=Pointwise(width, 2 * width), norm=nn.LayerNorm(2 * width))
        self.norm2 = nn.LayerNorm(2 * width)
        self.mlp = FeedForward(2 * width, 4 * width)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        keys = self.norm1(skip)
        x = torch.cat([x, skip], -1) + self.attn(efficient_attention(keys, keys, self.norm1(x)))
        return x + self.mlp(self.norm2(x))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stages = (3, 128, 7, 4), (128, 320, 3, 2), (320, 512, 3, 2)
        for s, (inputs, width, kernel, stride) in enumerate(stages, 1):
            proj = ConvLast(inputs, width, kernel, stride, kernel // 2)
            self.add_module(f"patch_embed{s}", group(proj=proj, norm=nn.LayerNorm(width)))
            self.add_module(f"block{s}", nn.Sequential(DualBlock(width), DualBlock(width)))
            self.add_module(f"norm{s}", nn.LayerNorm(width))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        e1 = self.norm1(self.block1(self.patch_embed1(x)))
        e2 = self.norm2(self.block2(self.patch_embed2(e1)))
        return e1, e2, self.norm3(self.block3(self.patch_embed3(e2)))


class DecoderLevel(nn.Module):
    def __init__(self, inputs: int, width: int, classes: int | None = None) -> None:
        super().__init__()
        self.x1_linear = nn.Linear(inputs, width)
        self.cross_attn = SkipFusion(width)
        self.concat_linear = nn.Linear(2 * width, width)
        self.layer_former_1 = DualBlock(width)
        self.layer_former_2 = DualBlock(width)
        self.layer_up = Expand(width, 4 if classes else 2)
        self.last_layer = Pointwise(width, classes) if classes else None

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = self.concat_linear(self.cross_attn(self.x1_linear(x), skip))
        return self.layer_up(self.layer_former_2(self.layer_former_1(x)), self.last_layer)


class DAEFormer(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.backbone = Encoder()
        self.decoder_2 = group(layer_up=Expand(512, 2))
        self.decoder_1 = DecoderLevel(256, 320)
        self.decoder_0 = DecoderLevel(160, 128, classes)

    def forward(self, x: Tensor) -> Tensor:
        e1, e2, e3 = self.backbone(to_last(x).expand(-1, -1, -1, 3).contiguous())
        return to_first(self.decoder_0(self.decoder_1(self.decoder_2(e3), e2), e1))
