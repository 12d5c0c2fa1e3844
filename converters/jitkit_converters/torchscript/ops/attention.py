"""The fused transformer operators. torch has no derivative for them, so they are written out."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.torch_compat import ENCODER_LAYER
from jitkit_converters.torchscript.ops.registry import builtin

KEY_PADDING = 1


@builtin("_native_multi_head_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    projections = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*projection).unflatten(-1, (heads, -1)).transpose(1, 2) for projection in projections)
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        # The fused kernel reads any mask as true or false.
        hidden = mask[:, None, None] if mask.dim() == 2 and mask_type == KEY_PADDING else mask
        scores = scores.masked_fill(hidden.bool(), -torch.inf)
    weights = scores.softmax(-1)
    output = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return output, (weights.mean(1) if average_weights else weights) if need_weights else None


@builtin("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    if x.is_nested:
        return ENCODER_LAYER(x, width, heads, *rest)
    use_gelu, norm_first, eps = rest[4:7]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return attention(x, x, x, width, heads, rest[0], rest[1], rest[2], rest[3], mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, rest[11], rest[12])
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), rest[13], rest[14])

    for block, (weight, bias) in ((attend, rest[7:9]), (feed_forward, rest[9:11])):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, eps)
    return x
