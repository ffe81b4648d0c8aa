"""The published encoder and vocoder as their authors lay them out, to be saved as TorchScript.

They share no code with the product's layers, so an import has something to be checked against.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Holder(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, Tensor) else part)


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.w_1, self.w_2 = nn.Linear(256, 2048), nn.Linear(2048, 256)

    def forward(self, x: Tensor) -> Tensor:
        return self.w_2(functional.silu(self.w_1(x)))


def heads(x: Tensor) -> Tensor:
    return x.reshape(1, -1, 4, 64).transpose(1, 2)


class Attention(Holder):
    def __init__(self):
        super().__init__(
            **{f"linear_{part}": nn.Linear(256, 256) for part in ("q", "k", "v", "out")},
            linear_pos=nn.Linear(256, 256, bias=False),
            pos_bias_u=torch.empty(4, 64),
            pos_bias_v=torch.empty(4, 64),
        )

    def forward(self, x: Tensor, places: Tensor, pairs: Tensor):
        new = torch.cat([heads(self.linear_k(x)), heads(self.linear_v(x))], 3)
        pairs, queries = torch.cat([pairs, new], 2), heads(self.linear_q(x))
        scores = (queries + self.pos_bias_u[:, None]) @ pairs[..., :64].mT
        scores += (queries + self.pos_bias_v[:, None]) @ heads(self.linear_pos(places)).mT
        attended = (scores / 8).softmax(3) @ pairs[..., 64:]
        return self.linear_out(attended.transpose(1, 2).flatten(2)), pairs


class Convolution(Holder):
    def __init__(self):
        super().__init__(
            pointwise_conv1=nn.Conv1d(256, 512, 1),
            depthwise_conv=nn.Conv1d(256, 256, 9, groups=256),
            norm=nn.LayerNorm(256),
            pointwise_conv2=nn.Conv1d(256, 256, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.depthwise_conv(functional.glu(self.pointwise_conv1(x), 1))
        return self.pointwise_conv2(functional.silu(self.norm(x.mT)).mT)


class EncoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn = Attention()
        self.feed_forward, self.feed_forward_macaron = FeedForward(), FeedForward()
        self.conv_module = Holder(
            streaming_conv=Convolution(), non_streaming_conv=nn.Conv1d(2, 2, 1)
        )
        for norm in ("ff", "mha", "ff_macaron", "conv", "final"):
            setattr(self, f"norm_{norm}", nn.LayerNorm(256))

    def forward(self, x: Tensor, places: Tensor, pairs: Tensor, inputs: Tensor):
        x = x + self.feed_forward_macaron(self.norm_ff_macaron(x)) / 2
        attended, pairs = self.self_attn(self.norm_mha(x), places, pairs)
        x = x + attended
        inputs = torch.cat([inputs, self.norm_conv(x).mT], 2)
        x = x + self.conv_module.streaming_conv(inputs).mT
        x = x + self.feed_forward(self.norm_ff(x)) / 2
        return self.norm_final(x), pairs, inputs[..., -8:]


class Normaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.empty(80))
        self.register_buffer("istd", torch.empty(80))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) * self.istd


class Recogniser(nn.Module):
    """MeanVC's file."""

    def __init__(self, layers, normalised):
        super().__init__()
        convolutions = nn.Conv2d(1, 256, 3, 2), nn.ReLU(), nn.Conv2d(256, 256, 3, 2), nn.ReLU()
        self.encoder = Holder(
            global_cmvn=Normaliser() if normalised else nn.Identity(),
            embed=Holder(
                conv=nn.Sequential(*convolutions), out=nn.Sequential(nn.Linear(4864, 256))
            ),
            encoders=nn.ModuleList(EncoderLayer() for _ in range(layers)),
            after_norm=nn.LayerNorm(256),
        )
        self.ctc, self.layers = nn.Linear(256, 8), layers

    @torch.jit.export
    def forward_encoder_chunk(
        self, fbank: Tensor, offset: int, limit: int, pairs: Tensor, inputs: Tensor
    ):
        x = self.encoder.embed.conv(self.encoder.global_cmvn(fbank)[:, None])
        x = self.encoder.embed.out(x.transpose(1, 2).flatten(2)) * 16
        if pairs.numel() == 0:
            pairs, inputs = torch.zeros(self.layers, 4, 0, 128), torch.zeros(self.layers, 1, 256, 8)
        positions = torch.arange(offset - pairs.shape[2], offset + x.shape[1])
        angles = positions[:, None] * 10000 ** (-torch.arange(128) / 128)
        places = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
        next_pairs, next_inputs = [], []
        for index, layer in enumerate(self.encoder.encoders):
            x, seen, recent = layer(x, places, pairs[index][None], inputs[index])
            next_pairs.append(seen[:, :, -limit:])
            next_inputs.append(recent)
        return self.encoder.after_norm(x), torch.cat(next_pairs), torch.stack(next_inputs)


class WrappedRecogniser(nn.Module):
    """MeanVC 2's file."""

    def __init__(self, layers):
        super().__init__()
        self.m = Recogniser(layers, normalised=False)

    def forward(self, fbank: Tensor, offset: Tensor, limit: Tensor, pairs: Tensor, inputs: Tensor):
        return self.m.forward_encoder_chunk(fbank, int(offset), int(limit), pairs, inputs)


class VocosBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.dwconv = nn.Conv1d(320, 320, 7, padding=3, groups=320)
        self.norm, self.gamma = nn.LayerNorm(320, eps=1e-6), nn.Parameter(torch.empty(320))
        self.pwconv1, self.pwconv2 = nn.Linear(320, 1536), nn.Linear(1536, 320)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.dwconv(x.mT).mT)
        return x + self.gamma * self.pwconv2(functional.gelu(self.pwconv1(y)))


class Vocos(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = Holder(
            embed=nn.Conv1d(80, 320, 7, padding=3),
            norm=nn.LayerNorm(320, eps=1e-6),
            convnext=nn.Sequential(*(VocosBlock() for _ in range(8))),
            final_layer_norm=nn.LayerNorm(320, eps=1e-6),
        )
        self.head = Holder(out=nn.Linear(320, 642), istft=Holder(window=torch.hann_window(640)))

    @torch.jit.export
    def decode(self, mel: Tensor) -> Tensor:
        x = self.backbone.convnext(self.backbone.norm(self.backbone.embed(mel).mT))
        magnitude, phase = self.head.out(self.backbone.final_layer_norm(x)).mT.chunk(2, 1)
        spectrum = torch.polar(magnitude.exp().clamp(max=100), phase)
        return torch.istft(spectrum, 640, 160, window=self.head.istft.window)
