import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import jitkit
from jitkit.probing.outputs import find_output
from jitkit.runtime.adoption import adopt
from jitkit_converters.batch import batch_size
from jitkit_converters.protocol import Loaded, Signature, ValueSpec
from tests.support.samples import onnx_file


class Stored(nn.Module):
    """Stands for a reader's module: `code` is what the file does with six normalised features."""

    def __init__(self, code):
        super().__init__()
        self.code, self.norm = code, nn.BatchNorm1d(6)
        self.norm.running_mean.normal_()

    def forward(self, x):
        return self.code(self.norm(x))


def fixed(code, stored=1):
    module = Stored(code).eval()
    signature = Signature((ValueSpec("x", torch.float32, (stored, 6)),), ())
    loaded = Loaded(module, signature, None, fixed_batch=stored)
    return copy.deepcopy(module), adopt(loaded, Path("fixed.pt"), jitkit.Model)


CODES = {
    "free": (lambda x: x * 2, []),
    "repair is right": (lambda x: x.view(batch_size(1), 2, 3).sum(1), ["batch_repaired"]),
    "repair mixes samples": (lambda x: x.view(2, batch_size(1), 3).sum(0), ["batch_mapped"]),
    "takes row 0": (lambda x: x[0].unsqueeze(0), ["batch_mapped"]),
    "reduces over all": (lambda x: x - x.mean(), ["batch_mapped"]),
    "branches": (lambda x: x if x.sum() > 0 else -x, ["batch_mapped"]),
}


@pytest.mark.parametrize("name", CODES)
def test_any_batch_equals_its_samples_alone(name):
    code, findings = CODES[name]
    original, model = fixed(code)
    x = torch.randn(5, 6)
    # The check must not rely on the first call's samples being different.
    model(torch.zeros(2, 6))
    torch.testing.assert_close(model(x), torch.cat([original(row[None]) for row in x]))
    assert [finding.code for finding in model.findings] == findings


@pytest.mark.parametrize("name", ["takes row 0", "branches"])
def test_a_mapped_model_trains_on_its_stored_statistics(name):
    original, model = fixed(CODES[name][0])
    x = torch.randn(5, 6)
    model.train()(x).square().sum().backward()
    sum(original(row[None]).square().sum() for row in x).backward()
    torch.testing.assert_close(model.norm.weight.grad, original.norm.weight.grad)
    assert torch.equal(model.norm.running_mean, original.norm.running_mean)


@pytest.mark.parametrize("name", ["takes row 0", "branches"])
def test_a_mapped_model_gives_the_logits_before_its_softmax(name):
    code = CODES[name][0]
    original, model = fixed(lambda x: (code(x) * x.sigmoid() * 500).softmax(1))
    x = torch.randn(5, 6)
    expected = torch.cat([code(h) * h.sigmoid() * 500 for h in original.norm(x).split(1)])
    torch.testing.assert_close(find_output(model, (x,)).logits(model, x), expected)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float32])
def test_each_sample_keeps_its_own_mask_although_the_first_masks_were_full(tmp_path, dtype):
    # As transformers export it: the mask is read through flat indices, which hold for the first sample alone.
    kind = {torch.int64: "int64", torch.bool: "bool", torch.float32: "float"}[dtype]
    text = f"""g (float[1,4] x, {kind}[1,4] mask) => (float[1,4] y) {{
        kept = Cast<to=9>(mask) flat = Reshape(kept, all) own = Gather(flat, places) y = Where(own, x, nil) }}"""
    constants = {"all": np.array([-1]), "places": np.arange(4)[None], "nil": np.array(0, np.float32)}
    model = jitkit.load(onnx_file(tmp_path / "model.onnx", text, **constants))
    x, mask = torch.randn(3, 4), torch.ones(3, 4).tril(1).to(dtype)
    model(x, torch.ones_like(mask))
    torch.testing.assert_close(model(x, mask), x * mask)
    converted = jitkit.load(model.save(tmp_path / "model.pt", (x[:1], torch.ones_like(mask[:1]))).path)
    torch.testing.assert_close(converted(x, mask), x * mask)


def test_a_file_fixed_at_two_takes_odd_batches():
    original, model = fixed(lambda x: torch.stack([x[0], x[1]]), stored=2)
    for size in (1, 5):
        x = torch.randn(size, 6)
        torch.testing.assert_close(model(x), original.norm(x))


def test_a_first_axis_that_is_time_is_not_cut_into_pieces():
    original, model = fixed(lambda x: x.cumsum(0), stored=4)
    x = torch.randn(7, 6)
    torch.testing.assert_close(model(x), original(x))
    assert [finding.code for finding in model.findings] == ["batch_fixed"]


def test_the_first_call_may_come_from_torch_export(tmp_path):
    text = "g (float[1, 2, 3] x) => (float[1, 4] y) { f = Reshape(x, shape) y = MatMul(f, w) }"
    model = jitkit.load(onnx_file(tmp_path / "m.onnx", text, shape=np.array([1, 6]), w=(6, 4)))
    program = torch.export.export(model, (torch.rand(3, 2, 3),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    x = torch.rand(7, 2, 3)
    torch.testing.assert_close(program.module()(x), x.flatten(1) @ model.w)


def test_the_first_call_of_a_tree_of_modules_may_come_from_torch_export(fixtures):
    model, x = jitkit.load(fixtures / "torchscript" / "fixed_view.pt"), torch.randn(3, 1, 4, 4)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), torch.cat([model(row[None]) for row in x]))


def test_a_recurrent_state_that_is_fixed_at_one_is_never_overrun():
    lstm = nn.LSTM(6, 64).eval()

    def code(x):
        state = [x.new_ones(batch_size(1), 1, 64).transpose(0, 1)] * 2
        return torch.lstm(x[None], state, lstm._flat_weights, True, 1, 0.0, False, False, False)[0][0]

    original, model = fixed(code)
    x = torch.randn(5, 6)
    torch.testing.assert_close(model(x), torch.cat([original(row[None]) for row in x]))
    assert [finding.code for finding in model.findings] == ["batch_repaired"]
