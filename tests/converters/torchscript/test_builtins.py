"""The expected values are those that torch.jit and torchvision give."""

from types import SimpleNamespace

import pytest
import torch

from jitkit_converters.errors import UnsupportedError
from jitkit_converters.torchscript.ops import recurrent, vision
from jitkit_converters.torchscript.reader import read

TEXT, LARGE = "éaz\xa0b", 2**40 + 1


@pytest.mark.parametrize(
    ("expression", "given", "expected"),
    [
        ('torch.percentFormat("%d %s", (3, x))', TEXT, f"3 {TEXT}"),
        ('torch.percentFormat("%d|%e|%s|%c|%%", (x, x, [1., x], 65))', 2.5, "2|2.500000e+00|[1., 2.5]|A|%"),
        ('torch.percentFormat("%s", x)', 7, "7"),
        ("torch.popitem(x)", {"a": 1, "b": 2}, ("a", 1)),
        ("torch.mul(x, x)", LARGE, 2199023255553),
        ("torch.__lshift__(x, 62)", LARGE, 2**62),
        ("torch.__rshift__(x, 70)", LARGE, 17179869184),
        ("int(x)", 2.5e30, -(2**63)),
        ("torch.len(x)", TEXT, 7),
        ("torch.upper(x)", TEXT, "éAZ\xa0B"),
        ('torch.find(x, "z")', TEXT, 3),
        ('torch.center(x, 9, "*")', TEXT, f"*{TEXT}*"),
        ("torch.slice(x, 0, 2)", TEXT, "é"),
        ("torch.add(x[0], x[1])", TEXT, "é"),
        ('torch.join("", torch.list(x))', TEXT, TEXT),
        (r'torch.eq(x, "\303\251")', "é", True),
    ],
)
def test_the_language_is_torchscripts_not_pythons(crafted, expression, given, expected):
    assert read(crafted(f"return {expression}")).module(given) == expected


@pytest.mark.parametrize("call", ["torch.from_the_future(x)", "(self).rare(x, )"])
def test_an_operator_that_is_missing_in_a_branch_fails_only_there(crafted, call):
    rare = "def rare(self, x: Tensor) -> Tensor:\n  return torch.from_the_future(x)"
    loaded = read(crafted(f"if torch.gt(torch.dim(x), 1):\n  x = {call}\nreturn x", members=rare))
    assert [finding.code for finding in loaded.findings] == ["missing_in_branch"]
    assert loaded.module(torch.ones(2)).tolist() == [1, 1]
    with pytest.raises(UnsupportedError, match="aten::from_the_future"):
        loaded.module(torch.ones(2, 2))
    with pytest.raises(UnsupportedError, match="aten::from_the_future"):
        read(crafted(f"return {call}", members=rare))


def test_boxes_are_suppressed_and_pooled_without_torchvision(crafted):
    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 6, 6]])
    model = read(crafted("return ops.torchvision.nms(x, torch.tensor([0.5, 0.9, 0.7]), 0.5)")).module
    assert model(boxes).tolist() == [1, 2]
    # On a ramp, the mean of a bin is the value at its centre.
    ramp = torch.arange(8.0).expand(2, 1, 8, 8) * torch.tensor([1, 10]).view(2, 1, 1, 1)
    pooled = vision.roi_align(ramp, torch.tensor([[1.0, 2, 2, 10, 10]]), 0.5, 1, 2, -1, True)
    assert pooled.flatten().tolist() == [15, 35]


def test_lengths_of_packed_sequences_stay_on_the_cpu(crafted):
    body = """lengths = torch.to(torch.tensor([2, 1]), torch.device("cpu"), 4)
data, sizes, = torch._pack_padded_sequence(torch.to(x, torch.device("cpu"), 6), lengths, True)
return data"""
    loaded = read(crafted(body))
    assert loaded.module.to("meta")(torch.ones(2, 2, 4)).shape == (3, 4)


@pytest.mark.parametrize(("gradients", "expected"), [(True, (0.0, True)), (False, (0.5, False))])
def test_cudnn_is_in_training_mode_without_dropout_whenever_gradients_are_wanted(monkeypatch, gradients, expected):
    calls = SimpleNamespace(input=lambda *args: args[5:7])
    monkeypatch.setattr(recurrent, "aten", SimpleNamespace(gru=calls))
    on_gpu, weights = SimpleNamespace(is_cuda=True), [torch.ones(3, 1)] * 2
    with torch.set_grad_enabled(gradients):
        assert recurrent._layer("gru")(on_gpu, None, weights, False, 2, 0.5, False, False, True) == expected
