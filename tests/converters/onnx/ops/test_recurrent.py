import pytest
import torch
from torch import nn

from tests.support.onnx_operator_cases import case

# Where each of ONNX's gates lies in torch's stack: iofc in ifgo, and zrh in rzn.
GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}


def onnx_weights(layer, name):
    def stacked(kind):
        suffixes = ["", "_reverse"][: 1 + layer.bidirectional]
        gates = [getattr(layer, f"{kind}_l0{suffix}").chunk(len(GATES[name])) for suffix in suffixes]
        return torch.stack([torch.cat([way[index] for index in GATES[name]]) for way in gates])

    return stacked("weight_ih"), stacked("weight_hh"), torch.cat([stacked("bias_ih"), stacked("bias_hh")], 1)


def torch_results(layer, x, states, lengths):
    source = x if lengths is None else nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    y, final = layer(source, tuple(states) if len(states) == 2 else states[0])
    y = y if lengths is None else nn.utils.rnn.pad_packed_sequence(y)[0]
    return [y.unflatten(2, (1 + layer.bidirectional, -1)).transpose(1, 2), *(final if len(states) == 2 else [final])]


@pytest.mark.parametrize("name", GATES)
@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, [2, 5, 3]])
@pytest.mark.parametrize("layout", [0, 1])
def test_layer_equals_torchs_in_outputs_states_and_gradients(name, direction, lengths, layout):
    layer = getattr(nn, name)(4, 6, bidirectional=direction == "bidirectional").double()
    x = torch.randn(5, 3, 4, dtype=torch.float64, requires_grad=True)
    states = [torch.randn(1 + layer.bidirectional, 3, 6).double().requires_grad_() for _ in range(1 + (name == "LSTM"))]
    expected = torch_results(layer, x, states, lengths)

    first, *initial = (tensor.transpose(0, layout) for tensor in (x, *states))
    attributes = {"direction": direction, "layout": layout} | ({"linear_before_reset": 1} if name == "GRU" else {})
    y, *final = case(name, 14, first, *onnx_weights(layer, name), lengths, *initial, results=3, **attributes).call()
    actual = [y.permute(1, 2, 0, 3) if layout else y, *(state.transpose(0, layout) for state in final)]

    torch.testing.assert_close(actual, expected)
    sources, directions = [x, *states, *layer.parameters()], [torch.randn_like(result) for result in expected]
    torch.testing.assert_close(*(torch.autograd.grad(results, sources, directions) for results in (actual, expected)))
