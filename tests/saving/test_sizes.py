"""Sizes that a file computes with tensor operators are numbers in the converted file, and nothing else is."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import jitkit
from tests.support.conversions import HAS_JIT, Function, assert_same, opened
from tests.support.samples import onnx_file

INTEGERS = {"zero": [0], "two": [2], "four": [4], "eight": [8], "back": [-1], "far": [-99], "pairs": [-1, 2]}
CONSTANTS = {name: np.array(value) for name, value in INTEGERS.items()} | {"w": (2, 3, 3, 3)}
# In float32 ten times 0.7 is 7, and in Python's floats it is just below.
RESIZE = """s = Shape(x) lead = Slice(s, zero, two) area = Slice(s, two, four) f = Cast<to=1>(area)
    factor = Constant<value = float {0.7}>() m = Mul(f, factor) low = Floor(m) new = Cast<to=7>(low)
    sizes = Concat<axis=0>(lead, new) h = Resize<mode="linear">(x, , , sizes)"""
LEGACY_PAD = """s = Shape(x) area = Slice(s, two, four) rest = Mod(area, four) given = Concat<axis=0>(rest, rest)
    n = Shape(given) missing = Sub(eight, n) none = ConstantOfShape<value = int64[1] {0}>(missing)
    all = Concat<axis=0>(given, none) rows = Reshape(all, pairs) turned = Slice(rows, back, far, zero, back)
    table = Transpose<perm=[1, 0]>(turned) amounts = Reshape(table, back) h = Pad(x, amounts)"""
COUNTED_LOOP = """go = Constant<value = bool {1}>() rounds = Constant<value = int64 {3}>()
    h = Loop(rounds, go, x) <body = b (int64 i, bool c, float[n,3,10,10] s) => (bool d, float[n,3,10,10] t) {
        d = Identity(c) f = Cast<to=1>(i) u = Add(s, f) t = Tanh(u) }>"""


@pytest.mark.parametrize("suffix", [".py", ".pt2"])
@pytest.mark.parametrize("body", [RESIZE, LEGACY_PAD, COUNTED_LOOP], ids=["resize", "pad", "loop"])
def test_onnx_sizes_that_pass_through_tensors(tmp_path, body, suffix):
    text = f"g (float[n,3,10,10] x) => (float[n,2,?,?] y) {{ {body} y = Conv(h, w) }}"
    source = onnx_file(tmp_path / "source.onnx", text, **CONSTANTS)
    path = jitkit.save(jitkit.load(source), tmp_path / f"model{suffix}").path
    x = torch.randn(7, 3, 10, 10)
    assert_same(opened(path)(x), opened(source)(x))
    assert b".item" not in path.read_bytes()


def resized(self, x):
    return self.conv(functional.interpolate(x, scale_factor=0.7, recompute_scale_factor=True))


@pytest.mark.skipif(not HAS_JIT, reason="needs torch.jit")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("function", [lambda self, x: self.conv(x[:, :, : (x.size(2) / 3).ceil().long()]), resized])
def test_traced_sizes_that_pass_through_tensors(tmp_path, function):
    torch.jit.trace(Function(function, conv=nn.Conv2d(3, 2, 3)), torch.randn(1, 3, 10, 10), check_trace=False).save(
        tmp_path / "source.pt"
    )
    path = jitkit.save(jitkit.load(tmp_path / "source.pt"), tmp_path / "model.py", input_shapes=["1,3,10,10"]).path
    x = torch.randn(7, 3, 10, 10)
    assert_same(opened(path)(x), opened(tmp_path / "source.pt")(x))
    assert ".item()" not in path.read_text()


def written_through_a_view(self, x):
    level = torch.zeros(2)
    level[1:].add_(x.sum())
    return x * 2 if level.sum() > 0 else -x


def test_a_tensor_that_the_input_was_written_into_is_no_constant(tmp_path):
    module = Function(written_through_a_view)
    converted = opened(jitkit.save(module, tmp_path / "model.py", torch.rand(2, 3)).path)
    for x in (torch.rand(7, 3), -torch.rand(7, 3)):
        assert_same(converted(x), module(x))


def test_a_random_number_is_no_constant(tmp_path):
    module = Function(lambda self, x: x * 0 if self.training and torch.rand(()) < 0.5 else x + 1)
    converted = opened(jitkit.save(module, tmp_path / "model.py", torch.rand(2, 3)).path).train()
    assert {converted(torch.ones(1, 3)).sum().item() for _ in range(40)} == {0, 6}


def test_a_stored_switch_stays_a_switch(tmp_path):
    module = Function(lambda self, x: x * 2 if self.switch > 0 else -x)
    module.register_buffer("switch", torch.ones(()))
    converted = opened(jitkit.save(module, tmp_path / "model.py", torch.rand(2, 3)).path)
    converted.load_state_dict({"switch": torch.zeros(())})
    assert_same(converted(torch.ones(1, 3)), -torch.ones(1, 3))


@pytest.mark.parametrize("is_buffer", [True, False])
def test_a_counter_of_calls_is_no_constant(tmp_path, is_buffer):
    module = Function(lambda self, x: -x if self.calls.add_(1) > 1000 else x * 2)
    if is_buffer:
        module.register_buffer("calls", torch.zeros(()), persistent=False)
    else:
        module.calls = torch.zeros(())
    with pytest.raises(jitkit.JitkitError, match="state between calls"):
        jitkit.save(module, tmp_path / "model.py", torch.rand(2, 3))


def test_a_number_assigned_to_a_slice_fills_it_in_onnx(tmp_path):
    def masked(self, x):
        mask = x.new_zeros(4, 4)
        mask[1:3].copy_(x.new_ones(()))
        return x + mask

    module, x = Function(masked), torch.randn(7, 4, 4)
    assert_same(opened(jitkit.save(module, tmp_path / "model.onnx", x[:1]).path)(x), module(x))
