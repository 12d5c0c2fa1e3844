"""The attention operators of the domain com.microsoft."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.onnx.ops import attention
from jitkit_converters.onnx.ops.arguments import Ints, only
from jitkit_converters.onnx.ops.attention import after_past, attend, distances, forbid, merge_heads, split_heads
from jitkit_converters.onnx.ops.microsoft import microsoft
from jitkit_converters.onnx.ops.registry import attributes_of


def _visible(mask: Tensor, k: Tensor) -> Tensor:
    """The keys that count, from flags, from lengths, or from ends followed by starts."""
    batch, keys = k.shape[0], torch.arange(k.shape[2], device=k.device)
    if mask.ndim in (2, 3):
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    if mask.ndim == 1 and mask.shape[0] == batch:
        return keys < mask.reshape(-1, 1, 1, 1)
    if mask.ndim == 1 and mask.shape[0] == 2 * batch:
        ends, starts = mask.reshape(2, -1, 1, 1, 1)
        return (keys < ends) & (keys >= starts)
    raise ValueError(f"a mask of shape {list(mask.shape)} is not implemented")


def _masked_attention(
    qkv: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
    causal_offset: int | None,
    penalty: float,
    scale: float | None,
) -> Tensor:
    q, k, v = qkv
    if mask is not None:
        bias = forbid(bias, _visible(mask, k), q, penalty)
    if causal_offset is not None:
        bias = forbid(bias, distances(q, k, causal_offset) >= 0, q)
    return merge_heads(attend(q, k, v, bias, scale or None))


def self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints = None,
    rotary_embedding_dim: int = 0,
    scale: float | None = None,
    unidirectional: int = 0,
    num_results: int = 1,
) -> tuple[Tensor, ...]:
    parts = projected.split(list(qkv_hidden_sizes), 2) if qkv_hidden_sizes else projected.chunk(3, 2)
    q, k, v = (split_heads(part, num_heads) for part in parts)
    if past is not None:
        k, v = after_past(past[0], k), after_past(past[1], v)
    offset = k.shape[2] - q.shape[2] if unidirectional else None
    y = _masked_attention((q, k, v), mask, bias, offset, mask_filter_value, scale)
    return (y,) if num_results == 1 else (y, torch.stack([k, v]))


@microsoft("Attention", weights=(1, 2))
@attributes_of(self_attention)
def packed_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """No masks of rank 4"""
    return self_attention(F.linear(x, weights.T, bias), mask, past, attention_bias, **attributes)


@microsoft("MultiHeadAttention", weights=(3,))
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float | None = None,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """No shared cache buffer, no output of scores"""
    if key is None:
        query, key, value = query.transpose(2, 3).flatten(3).unbind(2)
    elif value is None:
        key, value = key.transpose(2, 3).flatten(3).unbind(2)
    assert value is not None
    if bias is not None:
        width = query.shape[2]
        query = query + bias[:width]
        if key.ndim == 3:  # Keys and values that come in heads have had their bias.
            key, value = key + bias[width : 2 * width], value + bias[2 * width :]
    q = split_heads(query, num_heads)
    k, v = after_past(past_key, split_heads(key, num_heads)), after_past(past_value, split_heads(value, num_heads))
    if unidirectional and q.shape[2] != split_heads(key, num_heads).shape[2]:
        raise ValueError("unidirectional attention with more or fewer new keys than queries has no defined result")
    offset = (0 if past_key is None else past_key.shape[2]) if unidirectional else None
    return _masked_attention((q, k, v), mask, attention_bias, offset, mask_filter_value, scale), k, v


def _unscaled(attributes: dict[str, Any]) -> str | None:
    """`scale`: 1"""
    return None if attributes.get("scale", 1) == 1 else f"scale={attributes['scale']}"


@microsoft("RotaryEmbedding", check=_unscaled)
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if position_ids.ndim < 2:
        position_ids = position_ids.reshape(1, 1) + torch.arange(x.shape[-2], device=x.device)
    heads = num_heads or x.shape[-1] // (2 * cos.shape[1])
    return attention.rotary_embedding(
        x, cos, sin, position_ids, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=rotary_embedding_dim
    )


def _cached(past: Tensor | None, new: Tensor, positions: Tensor, total: int) -> Tensor:
    cache = new[:, :, :0] if past is None else past.to(new.dtype)
    cache = F.pad(cache, (0, 0, 0, max(total - cache.shape[2], 0)))
    # What lies beyond the last position is left over from padding.
    stale = torch.arange(cache.shape[2], device=new.device) > positions[:, -1:]
    return cache.masked_fill(stale[:, None, :, None], 0).scatter(2, positions[:, None, :, None].expand_as(new), new)


@microsoft("GroupQueryAttention", static=(6,))
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: int,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float | None = None,
    smooth_softmax: Literal[-1, 0] = 0,
    softcap: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """No attention sinks, quantized cache or normalization of queries and keys"""
    if key is None or value is None:
        q, k, v = split_heads(query, num_heads + 2 * kv_num_heads).split([num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        q, k, v = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    lengths = last_positions.reshape(-1, 1).long() + 1
    starts = (lengths - q.shape[2]).clamp(min=0)  # A first prompt that is padded starts at 0 all the same.
    positions = starts + torch.arange(q.shape[2], device=q.device)
    if do_rotary and cos is not None and sin is not None:
        ids = positions if position_ids is None else position_ids
        if position_ids is not None and q.shape[2] == only(total_length):
            ids = position_ids.flatten()[0] + positions  # As specified, a first prompt uses only the first of them.
        q, k = (attention.rotate(x, cos[ids], sin[ids], rotary_interleaved) for x in (q, k))
    k, v = (_cached(past, x, positions, only(total_length)) for past, x in ((past_key, k), (past_value, v)))
    behind = distances(q, k, starts[:, :, None, None])
    allowed = (behind >= 0) & (behind < local_window_size) if local_window_size >= 0 else behind >= 0
    if attention_bias is not None:
        attention_bias = F.pad(attention_bias, (0, k.shape[2] - attention_bias.shape[3]))
    return merge_heads(attend(q, k, v, forbid(attention_bias, allowed, q), scale or None, softcap)), k, v
