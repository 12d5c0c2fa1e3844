"""Recurrent layers. On a GPU they reach cuDNN, which asks for what `nn.RNNBase` sees to and stored code does not."""

from typing import Any

import torch
from torch import Tensor, nn

from jitkit_converters.torchscript.ops.registry import Implementation, builtins

aten = torch.ops.aten


def _layer(name: str) -> Implementation:
    packet = getattr(aten, name)

    def run(x: Tensor, *args: Any) -> Any:
        packed = not isinstance(args[2], bool)
        batch_sizes = [args[0].cpu()] if packed else []
        state, weights, biased, layers, dropout, train, both_ways, *batch_first = args[packed:]
        if x.is_cuda:
            _flatten(name.upper(), weights, biased, layers, both_ways)
            if not train and torch.is_grad_enabled():
                dropout, train = 0.0, True  # cuDNN keeps what its backward pass needs only in training mode.
        overload = packet.data if packed else packet.input
        return overload(x, *batch_sizes, state, weights, biased, layers, dropout, train, both_ways, *batch_first)

    return run


def _flatten(mode: str, weights: list[Tensor], biased: bool, layers: int, both_ways: bool) -> None:
    """Move the weights into one buffer, once, or cuDNN copies them there on each call."""
    if torch.compiler.is_compiling() or any(type(each) is not nn.Parameter for each in weights):
        return
    is_flat = weights[0].untyped_storage().data_ptr() == weights[-1].untyped_storage().data_ptr()
    if is_flat or not torch.cuda.is_initialized() or torch.is_inference_mode_enabled():
        return
    hidden = len(weights[0]) // {"LSTM": 4, "GRU": 3}.get(mode, 1)
    projection = 0 if weights[1].shape[1] == hidden else weights[1].shape[1]
    sizes = (weights[0].shape[1], hidden, layers, biased)
    holder = nn.RNNBase(mode, *sizes, bidirectional=both_ways, proj_size=projection, device="meta")
    for name, weight in zip(dict(holder.named_parameters()), weights, strict=True):
        setattr(holder, name, weight)
    holder.flatten_parameters()


builtins({name: _layer(name) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")})
