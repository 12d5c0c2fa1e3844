"""Attention, on torch's fused kernel unless the scores themselves are needed."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.onnx.ops.dtypes import known_type, torch_dtype
from jitkit_converters.onnx.ops.registry import op


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """[batch, heads, length, size], from that or from [batch, length, heads * size]."""
    if x.ndim == 4:
        return x
    if not heads:
        raise ValueError("an input of rank 3 needs the number of heads")
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def after_past(past: Tensor | None, x: Tensor) -> Tensor:
    return x if past is None else torch.cat([past, x], 2)


def forbid(bias: Tensor | None, allowed: Tensor, like: Tensor, penalty: float = -math.inf) -> Tensor:
    """Add `penalty` to the scores that are not allowed."""
    penalty = penalty if penalty == -math.inf else max(penalty, torch.finfo(like.dtype).min)
    added = torch.zeros_like(allowed, dtype=like.dtype).masked_fill(~allowed, penalty)
    return added if bias is None else bias + added


def distances(q: Tensor, k: Tensor, offset: Tensor | int) -> Tensor:
    """How far each key lies behind each query, when `offset` keys come before the first query."""
    return torch.arange(q.shape[2], device=q.device)[:, None] + offset - torch.arange(k.shape[2], device=q.device)


def _for_each_query_head(x: Tensor, q: Tensor) -> Tensor:
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None, softcap: float = 0.0) -> Tensor:
    """A query that may see no key gives zeros."""
    if softcap > 0:
        return _stages(q, k, bias, scale, softcap, None)[-1] @ _for_each_query_head(v, q)
    bias = None if bias is None else torch.atleast_2d(bias.to(q.dtype))
    return F.scaled_dot_product_attention(q, _for_each_query_head(k, q), _for_each_query_head(v, q), bias, scale=scale)


def _stages(
    q: Tensor, k: Tensor, bias: Tensor | None, scale: float | None, softcap: float, precision: int | None
) -> list[Tensor]:
    """The scores as they are, capped, masked, and as probabilities."""
    factor = q.shape[3] ** -0.5 if scale is None else scale
    root = math.sqrt(abs(factor))  # Half of it on each side keeps float16 from overflowing.
    raw = (q * math.copysign(root, factor)) @ (_for_each_query_head(k, q) * root).mT
    capped = softcap * torch.tanh(raw / softcap) if softcap > 0 else raw
    masked = capped if bias is None else capped + bias.to(capped.dtype)
    blind = (masked if bias is None else bias).isneginf().all(-1, keepdim=True)
    weights = masked.masked_fill(blind, 0).softmax(-1, dtype=torch_dtype(precision) if precision else None)
    return [raw, capped, masked, weights.masked_fill(blind, 0).to(raw.dtype)]


@op("Attention", since=23, check=known_type("softmax_precision"))
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    num_results: int = 1,
) -> tuple[Tensor, ...]:
    """No mask of one column for several keys, which the specification both broadcasts and pads"""
    q = split_heads(query, q_num_heads)
    k = after_past(past_key, split_heads(key, kv_num_heads))
    v = after_past(past_value, split_heads(value, kv_num_heads))
    bias = mask if mask is None or mask.dtype != torch.bool else forbid(None, mask, q)
    if bias is not None and bias.shape[-1] != k.shape[2]:
        if bias.shape[-1] == 1 and key_lengths is None:
            raise ValueError("a mask of one column may be broadcast or padded; expand it to the number of keys")
        bias = F.pad(bias.to(q.dtype), (0, k.shape[2] - bias.shape[-1]), value=-math.inf)
    offset: Tensor | int = 0 if past_key is None else past_key.shape[2]
    if key_lengths is not None:
        key_lengths = key_lengths.reshape(-1, 1, 1, 1)
        bias, offset = (
            forbid(bias, torch.arange(k.shape[2], device=q.device) < key_lengths, q),
            key_lengths - q.shape[2],
        )
    if is_causal or right_window_size >= 0:
        bias = forbid(bias, distances(q, k, offset) >= (0 if is_causal else -right_window_size), q)
    if left_window_size >= 0:
        bias = forbid(bias, distances(q, k, offset) <= left_window_size, q)
    if num_results < 4:
        y, scores = attend(q, k, v, bias, scale, softcap), []
    else:
        stages = _stages(q, k, bias, scale, softcap, softmax_precision)
        y, scores = stages[-1] @ _for_each_query_head(v, q), [stages[qk_matmul_output_mode]]
    return (y if query.ndim == 4 else merge_heads(y), k, v, *scores)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Rotary position embedding of [batch, heads, length, size], by tables of [batch, length, pairs]."""
    width, cos, sin = 2 * cos.shape[-1], cos.unsqueeze(-3), sin.unsqueeze(-3)
    a, b = (x[..., 0:width:2], x[..., 1:width:2]) if interleaved else x[..., :width].chunk(2, -1)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).flatten(-2)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


# Written out so that its tables are never taken for weights, as the factors in its function body could be.
@op("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads)
    if position_ids is not None:
        cos, sin = cos[position_ids], sin[position_ids]
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    y = rotate(heads, cos[..., :pairs], sin[..., :pairs], interleaved)
    return y if x.ndim == 4 else merge_heads(y)
