"""Control flow that depends on the input's values is kept, or refused."""

import pytest
import torch
from torch import nn

import jitkit
from tests.support.conversions import HAS_JIT, Function, assert_same, opened

SUFFIXES = [".onnx", ".pt", ".pt2", ".py"]


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(0.5))
        self.narrow = nn.Linear(4, 4, bias=False)

    def forward(self, x, level):
        return self.wide(x) if bool(level > 0) else self.narrow(x)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = Gate()
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        if bool(x.isnan().any()):
            raise ValueError("not a number")
        y = self.gate(x, x.sum())
        if x.abs().max().item() > 5:
            y = y / 2
        return self.fc(y.view(x.size(0), -1))


def spread(batch=7):
    """Inputs of each sign and magnitude, which between them take every path."""
    return [(torch.rand(batch, 4) + 0.1) * factor for factor in (1, -1, 20, -20)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_branch_and_check_is_kept(tmp_path, suffix):
    module = Gated().eval()
    saved = jitkit.save(module, tmp_path / f"model{suffix}", torch.rand(1, 4))
    assert [finding.code for finding in saved.findings] == ["input_checked"]
    for converted in (opened(saved.path), *([] if suffix == ".py" else [jitkit.load(saved.path)])):
        for x in spread():
            assert_same(converted(x), module(x))
        with pytest.raises(Exception, match=r"not a number|out of"):
            converted(torch.full((3, 4), torch.nan))


@pytest.mark.parametrize("suffix", [".pt", ".py"])
def test_branches_train_like_the_original(tmp_path, suffix):
    module = Gated()
    converted = opened(jitkit.save(module, tmp_path / f"model{suffix}", torch.rand(1, 4)).path)
    inputs = spread()
    for each in (module, converted):
        torch.manual_seed(1)
        sum(each.train()(x).square().sum() for x in inputs).backward()
    torch.testing.assert_close(dict(converted.state_dict()), dict(module.state_dict()))
    torch.testing.assert_close(*({name: p.grad for name, p in each.named_parameters()} for each in (converted, module)))


def test_source_has_each_branch_once_and_stock_layers_in_it(tmp_path):
    jitkit.save(Gated(), tmp_path / "model.py", torch.rand(1, 4))
    text = (tmp_path / "model.py").read_text()
    assert [text.count(call) for call in ("self.fc(", "self.wide(", "self.narrow(", "nn.Linear(")] == [1, 1, 1, 3]


@pytest.mark.skipif(not HAS_JIT, reason="needs torch.jit")
@pytest.mark.parametrize("suffix", [".onnx", ".pt2", ".py"])
def test_a_scripted_file_keeps_its_branches(tmp_path, suffix):
    module = Gated().eval()
    torch.jit.script(module).save(tmp_path / "scripted.pt")
    converted = opened(jitkit.load(tmp_path / "scripted.pt").save(tmp_path / f"model{suffix}", torch.rand(1, 4)).path)
    for x in spread():
        assert_same(converted(x), module(x))


def nested(self, x):
    if x.sum() > 0:
        if x.max() > 5:
            return x.sin(), x
        x = x + torch.tensor([1.0, 2, 3, 4])
    elif x.min() < -5:
        x = x * torch.tensor([4.0, 3, 2, 1])
    return x.cos(), x * x.shape[0]


def remembered(self, x):
    """The two sides look alike up to the second branch."""
    factor = 2 if x.sum() > 0 else 3
    return x * factor if x.abs().max() > 5 else x


def shared_memory(self, x):
    y = x + 1
    alias = y[:, :2] if x.sum() > 0 else y[:, :2] * 2
    alias.mul_(3)
    return y, alias


def early_exit(self, x):
    for _ in range(4):
        x = x / 2
        if x.abs().max() < 1:
            break
    return x


def without_gradients(self, x):
    with torch.no_grad():
        scale = x.mean() if x.sum() > 0 else x.max()
    return x * scale


def other_width(self, x):
    return x[:, :2] if x.sum() > 0 else x * 2


def crossed(self, x):
    a, b = x.sin(), x.cos()
    return (a - b).t() if x.sum() > 0 else (b - a).t()


@pytest.mark.parametrize("suffix", [".onnx", ".py"])
@pytest.mark.parametrize(
    "function", [nested, remembered, shared_memory, early_exit, without_gradients, other_width, crossed]
)
def test_shapes_of_control_flow(tmp_path, function, suffix):
    module = Function(function)
    converted = opened(jitkit.save(module, tmp_path / f"model{suffix}", torch.rand(2, 4)).path)
    for x in (*spread(), torch.full((1, 4), 3.0), torch.full((3, 4), 6.0)):
        assert_same(converted(x), module(x))


def test_a_branch_that_no_input_was_found_for_is_kept_and_reported(tmp_path):
    module = Function(lambda self, x: x * 2 if x[0, 0] == 0.375 else x)
    saved = jitkit.save(module, tmp_path / "model.pt", torch.rand(2, 4))
    assert [finding.code for finding in saved.findings] == ["branch_unchecked"]
    assert_same(opened(saved.path)(torch.full((3, 4), 0.375)), torch.full((3, 4), 0.75))


def halving(self, x):
    while x.max() > 0.01:
        x = x / 2
    return x


def counting(self, x):
    if x.sum() < -1000:
        self.calls += 1
    return x * self.calls


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (halving, "repeats a step until"),
        (counting, "keeps state"),
        (lambda self, x: sum(x for _ in range(int(x.sum()) + 1)), "length of a loop"),
        (lambda self, x: x if x.sum() > 0 else (x, x), "number, rank or dtype of its outputs"),
        (lambda self, x: x if x.sum() > 0 else x.double(), "number, rank or dtype of its outputs"),
        (lambda self, x: x if x.sum() > 0 else torch.from_numpy(x.numpy()), "cannot capture it"),
        (lambda self, x: x * 2 if x.sum() > 0 and x.shape[0] > 40 else x, "another path at the size 41"),
        (lambda self, x: x * 2 if x.sum() < 0 and x.shape[0] > 40 else x, "another path at the size 41"),
    ],
)
def test_what_cannot_be_kept_is_refused(tmp_path, function, message):
    with pytest.raises(jitkit.JitkitError, match=message):
        jitkit.save(Function(function, calls=1), tmp_path / "model.pt", torch.rand(2, 4))
    assert not any(tmp_path.iterdir())
