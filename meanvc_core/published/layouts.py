"""Where each published tensor goes in our layers."""

import re

import torch

from meanvc_core.bases import MEL_BANDS
from meanvc_core.nn.meanflow import conformer, vocos
from meanvc_core.nn.meanflow.card import CardDecoder
from meanvc_core.nn.meanflow.conformer import BNF_WIDTH, SUBSAMPLED_BINS, TAPS, Conformer
from meanvc_core.nn.meanflow.flow import WIDTH, MeanFlowDiT
from meanvc_core.nn.meanflow.mrte import HEADS, Mrte, PromptLayer
from meanvc_core.nn.meanflow.utte import Utte
from meanvc_core.published.checkpoint import Checkpoint
from meanvc_core.units import EMBEDDING_WIDTH

POINTWISE = (1,)


def encoder_layer_count(file: Checkpoint) -> int:
    numbers = (re.match(r"encoder\.encoders\.(\d\d?)\.", name) for name in file.tensors)
    return 1 + max((int(number[1]) for number in numbers if number), default=0)


@torch.no_grad()
def read_encoder(file: Checkpoint, encoder: Conformer) -> None:
    front = encoder.subsampler
    if file.has("encoder.global_cmvn.mean"):
        front.mean.copy_(file.take("encoder.global_cmvn.mean", MEL_BANDS))
        front.inverse_deviation.copy_(file.take("encoder.global_cmvn.istd", MEL_BANDS))
    # Channels come first in the file, and last in our layers.
    for layer, name, shape, channels in (
        (front.first, "conv.0", (1, 3, 3), 1),
        (front.second, "conv.2", (BNF_WIDTH, 3, 3), BNF_WIDTH),
        (front.out, "out.0", (BNF_WIDTH * SUBSAMPLED_BINS,), BNF_WIDTH),
    ):
        weight = file.take(f"encoder.embed.{name}.weight", BNF_WIDTH, *shape)
        layer.weight.copy_(weight.reshape(BNF_WIDTH, channels, -1).mT.flatten(1))
        layer.bias.copy_(file.take(f"encoder.embed.{name}.bias", BNF_WIDTH))
    for index, each in enumerate(encoder.layers):
        assert isinstance(each, conformer.Layer)
        _read_conformer_layer(file, each, f"encoder.encoders.{index}")
    file.fill(encoder.norm, "encoder.after_norm")
    # The file holds the rest of a recogniser too, and a table of positions.
    file.finish(unused=r"^(?!encoder\.)|non_streaming_conv|\.pe$")


def _read_conformer_layer(file: Checkpoint, layer: conformer.Layer, at: str) -> None:
    for feed, suffix in ((layer.first_feed, "_macaron"), (layer.last_feed, "")):
        file.fill(feed.norm, f"{at}.norm_ff{suffix}")
        file.fill(feed.up, f"{at}.feed_forward{suffix}.w_1")
        file.fill(feed.down, f"{at}.feed_forward{suffix}.w_2")
    attention, stored = layer.attention, f"{at}.self_attn"
    file.fill(attention.norm, f"{at}.norm_mha")
    file.fill(attention.query, f"{stored}.linear_q")
    file.fill(attention.key_value, f"{stored}.linear_k", f"{stored}.linear_v")
    file.fill(attention.out, f"{stored}.linear_out")
    attention.position.weight.copy_(file.take(f"{stored}.linear_pos.weight", BNF_WIDTH, BNF_WIDTH))
    attention.position.bias.zero_()
    attention.content_bias.copy_(file.take(f"{stored}.pos_bias_u", 4, BNF_WIDTH // 4).flatten())
    attention.position_bias.copy_(file.take(f"{stored}.pos_bias_v", 4, BNF_WIDTH // 4).flatten())
    convolution, stored = layer.convolution, f"{at}.conv_module.streaming_conv"
    file.fill(convolution.norm, f"{at}.norm_conv")
    file.fill(convolution.up, f"{stored}.pointwise_conv1", taps=POINTWISE)
    convolution.taps.copy_(file.take(f"{stored}.depthwise_conv.weight", BNF_WIDTH, 1, TAPS)[:, 0].T)
    convolution.bias.copy_(file.take(f"{stored}.depthwise_conv.bias", BNF_WIDTH))
    file.fill(convolution.inner_norm, f"{stored}.norm")
    file.fill(convolution.down, f"{stored}.pointwise_conv2", taps=POINTWISE)
    file.fill(layer.norm, f"{at}.norm_final")


@torch.no_grad()
def read_decoder(file: Checkpoint, decoder: MeanFlowDiT, timbre: Utte | Mrte) -> None:
    file.fill(decoder.embed_t.layers, "t_time_embed.time_mlp")
    file.fill(decoder.embed_r.layers, "r_time_embed.time_mlp")
    inputs = decoder.embed_noisy, decoder.embed_content, decoder.embed_speaker
    widths = [layer.in_features for layer in inputs]
    joined = file.take("input_embed.proj.weight", WIDTH, sum(widths))
    for layer, weight in zip(inputs, torch.split(joined, widths, 1), strict=True):
        layer.weight.copy_(weight)
    decoder.embed_content.bias.copy_(file.take("input_embed.proj.bias", WIDTH))
    for index, block in enumerate(decoder.stack):
        at = f"transformer_blocks.{index}"
        file.fill(block.modulation, f"{at}.attn_norm.linear")
        file.fill(block.qkv, *(f"{at}.attn.to_{part}" for part in "qkv"))
        file.fill(block.q_norm, f"{at}.attn.q_norm")
        file.fill(block.k_norm, f"{at}.attn.k_norm")
        file.fill(block.out, f"{at}.attn.to_out.0")
        file.fill(block.up, f"{at}.ff.ff.0.0")
        file.fill(block.down, f"{at}.ff.ff.2")
    file.fill(decoder.modulation, "norm_out.linear")
    file.fill(decoder.head, "proj_out")
    if isinstance(decoder, CardDecoder):
        file.fill(decoder.embed_clean, "cache_embed")
    if isinstance(timbre, Utte):
        _read_utte(file, timbre)
    else:
        _read_mrte(file, timbre)
    # A constant, and the counters of a training checkpoint's average.
    file.finish(unused=r"^(rotary_embed\.inv_freq|initted|step)$")


def _read_utte(file: Checkpoint, utte: Utte) -> None:
    for tokens, part in ((utte.keys, "k"), (utte.values, "v")):
        file.fill(tokens.make, f"gtm.mlp_{part}")
        tokens.prior.copy_(file.take(f"gtm.{part}_prior", *tokens.prior.shape))
        file.fill(tokens.norm, f"gtm.norm_{part}")
        file.fill(tokens.project, f"temporal_timbre.{part}_proj")
    file.fill(utte.query, "temporal_timbre.q_proj")
    file.fill(utte.out, "temporal_timbre.out_proj")
    file.fill(utte.norm, "temporal_timbre.attn_norm")


def _read_mrte(file: Checkpoint, mrte: Mrte) -> None:
    """What acts on the speaker embedding, and the keys' bias, are checked and have no effect."""
    file.take("timbre_encoder.vp_proj.weight", BNF_WIDTH, EMBEDDING_WIDTH)
    for index, layer in enumerate(mrte.layers):
        assert isinstance(layer, PromptLayer)
        at = f"timbre_encoder.prompt_vp_encoders.{index}"
        keys = file.take(f"{at}.self_attn.linear_k.weight", BNF_WIDTH, MEL_BANDS + BNF_WIDTH)
        layer.key_weight.copy_(keys[:, :MEL_BANDS].reshape(HEADS, -1, MEL_BANDS))
        file.take(f"{at}.self_attn.linear_k.bias", BNF_WIDTH)
        file.fill(layer.query, f"{at}.self_attn.linear_q")
        file.fill(layer.value, f"{at}.self_attn.linear_v")
        file.fill(layer.out, f"{at}.self_attn.linear_out")
        file.fill(layer.up, f"{at}.ffn.w_1")
        file.fill(layer.down, f"{at}.ffn.w_2")
        file.fill(layer.first_norm, f"{at}.norm1")
        file.fill(layer.last_norm, f"{at}.norm2")


@torch.no_grad()
def read_vocoder(file: Checkpoint, vocoder: vocos.Vocos) -> None:
    first, *blocks = vocoder.layers
    assert isinstance(first, vocos.Mixer)
    _read_mixer(file, first, "backbone.embed", "backbone.norm")
    for index, block in enumerate(blocks):
        assert isinstance(block, vocos.Block)
        at = f"backbone.convnext.{index}"
        _read_mixer(file, block.mixer, f"{at}.dwconv", f"{at}.norm")
        file.fill(block.up, f"{at}.pwconv1")
        file.fill(block.down, f"{at}.pwconv2")
        gamma = file.take(f"{at}.gamma", vocos.WIDTH)
        block.down.weight.mul_(gamma[:, None])
        block.down.bias.mul_(gamma)
    file.fill(vocoder.norm, "backbone.final_layer_norm")
    file.fill(vocoder.head, "head.out")
    # A window, and the mel analysis that Vocos keeps for training.
    file.finish(unused=r"^(head\.istft\.window$|feature_extractor\.)")


def _read_mixer(file: Checkpoint, mixer: vocos.Mixer, convolution: str, norm: str) -> None:
    weight, bias = mixer.convolution.weight[:, :, 0], mixer.convolution.bias
    assert bias is not None
    weight.copy_(file.take(f"{convolution}.weight", *weight.shape))
    bias.copy_(file.take(f"{convolution}.bias", *bias.shape))
    file.fill(mixer.norm, norm)
