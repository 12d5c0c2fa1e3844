import pytest
import safetensors.torch
import torch
from torch import nn

import jitkit
from jitkit.core.state import metadata_of
from tests.support.conversions import Classifier


def write_with_bars(state, path):
    safetensors.torch.save_file({name.replace(".", "|"): tensor for name, tensor in state.items()}, path)


WRITERS = {
    "state dict": torch.save,
    "checkpoint": lambda state, path: torch.save({"epoch": 3, "state_dict": state}, path),
    "data parallel": lambda state, path: torch.save({f"module.{k}": v for k, v in state.items()}, path),
    "safetensors": safetensors.torch.save_file,
    "tch-rs names": write_with_bars,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_weights_go_in_by_name_whatever_the_suffix(tmp_path, kind):
    donor, model = Classifier(), Classifier()
    WRITERS[kind](donor.state_dict(), tmp_path / "weights.bin")
    assert jitkit.load_weights(model, tmp_path / "weights.bin") == []
    torch.testing.assert_close(model.state_dict(), donor.state_dict(), rtol=0, atol=0)


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore")
def test_a_libtorch_tensor_archive_goes_in(tmp_path):
    archive, model = nn.Module(), nn.Linear(2, 3)
    archive.weight, archive.bias = nn.Parameter(torch.randn(3, 2)), nn.Parameter(torch.randn(3))
    torch.jit.script(archive).save(tmp_path / "weights.ot")
    jitkit.load_weights(model, tmp_path / "weights.ot")
    assert torch.equal(model.weight, archive.weight) and torch.equal(model.bias, archive.bias)


def test_weights_that_jitkit_trained_bring_their_new_head_and_their_record(tmp_path, fixtures):
    start, model = fixtures / "stored" / "start.onnx", jitkit.load(fixtures / "stored" / "start.onnx")
    images, labels = torch.rand(12, *model.signature.inputs[0].shape[1:]), torch.arange(12) % 6
    jitkit.fit(model, jitkit.from_arrays(images, labels), epochs=1, new_head=True, normalize="signed", val_fraction=0)
    model.save(tmp_path / "tuned.safetensors")
    fresh = jitkit.load(start)
    jitkit.load_weights(fresh, tmp_path / "tuned.safetensors")
    assert fresh(images).shape == (12, 6) and torch.equal(fresh(images), model.eval()(images))
    assert metadata_of(fresh).normalization["name"] == "signed"


def test_every_misfit_is_listed_and_nothing_changes_unless_partial(tmp_path):
    model, state = Classifier(), Classifier().state_dict()
    before = model.conv.weight.clone()
    state |= {"fc.bias": torch.zeros(7), "stray": state.pop("norm.bias")}
    torch.save(state, tmp_path / "weights.pt")
    with pytest.raises(jitkit.JitkitError) as refusal:
        jitkit.load_weights(model, tmp_path / "weights.pt")
    for part in ("Missing: norm.bias.", "Extra: stray.", "fc.bias ([7] in the file, [3] in the model)"):
        assert part in str(refusal.value)
    assert torch.equal(model.conv.weight, before)

    (finding,) = jitkit.load_weights(model, tmp_path / "weights.pt", strict=False)
    assert finding.code == "weights_partial" and "norm.bias" in finding.message
    assert torch.equal(model.conv.weight, state["conv.weight"])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: torch.save(nn.Linear(2, 2), path), "no plain state dict"),
        (lambda path: torch.save([1, 2], path), "no tensors with names"),
        (lambda path: path.write_bytes(safetensors.torch.save({"weight": torch.ones(9)})[:-8]), "truncated"),
    ],
)
def test_a_file_that_holds_no_weights_is_explained(tmp_path, write, message):
    write(tmp_path / "weights.pt")
    with pytest.raises(jitkit.JitkitError, match=message):
        jitkit.load_weights(nn.Linear(2, 2), tmp_path / "weights.pt")


def test_a_flipped_byte_in_a_state_dict_is_noticed(tmp_path):
    donor = nn.Linear(4, 4)
    torch.save(donor.state_dict(), tmp_path / "weights.pt")
    data = bytearray((tmp_path / "weights.pt").read_bytes())
    data[data.index(donor.weight.detach().numpy().tobytes())] ^= 1
    (tmp_path / "weights.pt").write_bytes(data)
    with pytest.raises(jitkit.JitkitError, match="damaged"):
        jitkit.load_weights(nn.Linear(4, 4), tmp_path / "weights.pt")


@pytest.mark.parametrize("change", [lambda t: t.to(torch.int8), lambda t: t.to("meta"), lambda t: t.to(torch.cfloat)])
def test_a_tensor_of_another_kind_is_listed_and_not_cast(tmp_path, change):
    torch.save({"weight": change(torch.ones(2, 2)), "bias": torch.ones(2).half()}, tmp_path / "weights.pt")
    with pytest.raises(jitkit.JitkitError, match=r"Of another kind: weight \([^)]*\)\.\nGive --partial"):
        jitkit.load_weights(nn.Linear(2, 2), tmp_path / "weights.pt")


def test_refused_weights_of_a_wider_model_leave_the_head_as_it_was(tmp_path):
    narrow, wide = (nn.Sequential(nn.Linear(4, size), nn.ReLU(), nn.Linear(size, size)) for size in (3, 5))
    jitkit.save(narrow, tmp_path / "narrow.pt", torch.rand(2, 4))
    jitkit.save(wide, tmp_path / "wide.pt", torch.rand(2, 4))
    jitkit.load(tmp_path / "wide.pt").save(tmp_path / "wide.safetensors")
    model = jitkit.load(tmp_path / "narrow.pt")
    with pytest.raises(jitkit.JitkitError, match="do not fit"):
        jitkit.load_weights(model, tmp_path / "wide.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), dict(narrow.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("tensor", [torch.eye(2, dtype=torch.complex128), torch.eye(2).to_sparse()])
def test_a_tensor_that_safetensors_cannot_hold_is_refused(tmp_path, tensor):
    with pytest.raises(jitkit.JitkitError, match="Cannot write"):
        jitkit.save(nn.ParameterDict({"weight": tensor}), tmp_path / "weights.safetensors")
    assert not any(tmp_path.iterdir())


def test_a_record_from_a_newer_jitkit_is_reported(tmp_path):
    module = nn.Linear(2, 2)
    safetensors.torch.save_file(module.state_dict(), tmp_path / "new.safetensors", {"jitkit": '{"version": 99}'})
    assert [each.code for each in jitkit.load_weights(module, tmp_path / "new.safetensors")] == ["record_unreadable"]
