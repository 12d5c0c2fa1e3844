import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn

import jitkit
from jitkit import jit
from tests.support.samples import DIGITS

NAMES = ("load", "save", "script", "trace")


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(5, 2, 3)

    def forward(self, x, shift=0.5, scale=None):
        return (self.conv(x) + shift).mean(-1) * (1 if scale is None else scale)

    def features(self, x):
        return self.conv(x)


def reloaded(module, **options):
    jit.save(module, buffer := io.BytesIO(), **options)
    buffer.seek(0)
    return jit.load(buffer)


def test_install_adds_only_what_is_missing(monkeypatch):
    monkeypatch.setattr(torch.jit, "script", own := object(), raising=False)
    for name in ("load", "save", "trace"):
        monkeypatch.setattr(torch.jit, name, None, raising=False)  # So that the end of the test restores it.
        monkeypatch.delattr(torch.jit, name)
    assert jit.install() == ["load", "save", "trace"] and jit.install() == []
    assert torch.jit.script is own and isinstance(
        torch.jit.load(DIGITS, map_location=torch.device("cpu")), jitkit.Model
    )


@pytest.mark.reference
@pytest.mark.parametrize("name", NAMES)
def test_the_signatures_are_torchs(name):
    assert list(inspect.signature(getattr(jit, name)).parameters) == list(
        inspect.signature(getattr(torch.jit, name)).parameters
    )


@pytest.mark.reference
def test_modes_and_extra_files_are_those_of_torch(tmp_path):
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))
    module[2].eval()
    torch.jit.save(torch.jit.script(module), tmp_path / "m.pt", {"a": "text", "b": b"\xff"})
    ours, theirs = ({"a": "", "b": "", "absent": ""} for _ in range(2))
    model, reference = jit.load(tmp_path / "m.pt", "cpu", ours), torch.jit.load(tmp_path / "m.pt", "cpu", theirs)
    assert ours == theirs and [m.training for m in model.modules()] == [True, True, True, False]
    torch.testing.assert_close(model(x := torch.randn(4, 3)), reference(x))
    jit.save(model, tmp_path / "again.bin", {"absent": "now"})
    torch.jit.load(tmp_path / "again.bin", _extra_files=theirs)
    assert theirs == {"a": b"text", "b": b"\xff", "absent": b"now"} and "absent" not in model.extra_files


def test_load_keeps_the_stored_mode(fixtures):
    assert jit.load(fixtures / "torchscript" / "traced_in_training.pt").training and not jit.load(DIGITS).training


def test_script_gives_back_what_it_gets():
    for thing in (lambda x: x, Scaled, Scaled()):
        assert jit.script(thing) is thing
    with pytest.raises(jitkit.JitkitError, match=r"jit\.trace"):
        jit.save(jit.script(lambda x: x), io.BytesIO())


def test_a_scripted_module_is_saved_from_its_last_call_and_takes_other_sizes(tmp_path):
    module = jit.script(Scaled())
    module(torch.randn(1, 5, 7), scale=torch.tensor(2.0))
    module = pickle.loads(pickle.dumps(copy.deepcopy(module)))
    with pytest.warns(UserWarning, match="holds for shift=0.5 only"):
        module.save(tmp_path / "m.anything", _extra_files={"note": "x"})
    x, scale, model = torch.randn(3, 5, 20), torch.tensor(3.0), jit.load(tmp_path / "m.anything")
    torch.testing.assert_close(model(x, scale), module(x, scale=scale))
    assert model.extra_files == {"note": "x"} and module.training


def test_a_scripted_module_that_was_never_called_is_saved_from_a_guess_or_refused():
    module, x = jit.script(nn.Sequential(nn.Linear(6, 4), nn.Dropout()).eval()), torch.randn(5, 6)
    torch.testing.assert_close(reloaded(module)(x), module(x))
    with pytest.raises(jitkit.JitkitError, match=r"jit\.trace"):
        reloaded(jit.script(nn.Bilinear(5, 7, 2)))


def test_a_trace_shares_tensors_but_no_mode():
    module, x = Scaled().eval(), torch.randn(2, 5, 9)
    traced = jit.trace(module, example_kwarg_inputs={"x": x})
    module.train().conv.bias.data += 1
    assert traced.conv.bias is module.conv.bias and not traced.conv.training and not hasattr(module, "save")
    torch.testing.assert_close(reloaded(traced)(x), module(x))
    with pytest.raises(RuntimeError, match="channels"):
        jit.trace(module, torch.randn(2, 4, 9))


def test_functions_and_methods_are_traced():
    module, x, table = Scaled(), torch.randn(2, 5, 9), torch.randn(9)
    for function, inputs in ((module.features, (x,)), (lambda a, b: a * table + b, (x, x + 1))):
        torch.testing.assert_close(reloaded(jit.trace(function, inputs))(*inputs), function(*inputs))
