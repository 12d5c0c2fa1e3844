import json
import struct
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import jitkit
from jitkit_converters.errors import JitkitError
from jitkit_converters.torchscript.reader import read, read_tensors
from tests.support.torchscript_sweep import TOLERANCE, sweep

FOLDER = Path(__file__).parents[4] / "fixtures" / "torchscript"
FILES = sorted(str(each.relative_to(FOLDER)) for each in FOLDER.rglob("*.pt*") if each.suffix != ".json")
FILES.remove("expected.pt")
REWRITTEN = ("traced_in_training.pt", "old/xnnpack_1_8.pt")
WITH_WEIGHTS = [name for name in FILES if not name.startswith(("old/changed", "old/spaced", "stateful"))]
NOT_FOR_TODAYS_TORCH = ("_1_0.pt", "_1_2.pt", "cuda.pt", "fixed_", "xnnpack_1_8.ptl")


@pytest.fixture
def example(archives, inputs_of):
    def inputs(name):
        if name.startswith("old/"):
            return (torch.tensor(json.loads((archives / f"{name}.json").read_text())["input"]),)
        return inputs_of(name)

    return inputs


def load_in_torch(path, mobile=False):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if mobile:
            from torch.jit.mobile import _load_for_lite_interpreter

            return _load_for_lite_interpreter(str(path))
        return torch.jit.load(path)


def assert_within_precision(actual, wanted, name):
    tolerance = 2e-3 if name == "half.pt" else 1e-4
    assert_close(actual, wanted, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", [name for name in FILES if name not in REWRITTEN])
def test_untrained_file_is_saved_bit_for_bit(name, archives, entries_of, tmp_path):
    loaded = read(archives / name)
    assert loaded.source_file.write(loaded.module, tmp_path / "out.pt", None) == []
    before, after = entries_of(archives / name), entries_of(tmp_path / "out.pt")
    changed = {entry for entry in before | after if before.get(entry) != after.get(entry)}
    # The bytes between the views of one storage are not weights, and are not kept.
    assert changed <= ({"data/0"} if name == "views.pt" else set())


@pytest.mark.parametrize("name", WITH_WEIGHTS)
def test_tuned_file_gives_the_tuned_outputs(name, archives, example, tune, tmp_path):
    model, inputs, target = jitkit.load(archives / name), example(name), tmp_path / Path(name).name
    before = model(*inputs)
    tune(model, inputs).save(target, inputs)
    again = jitkit.load(target)
    assert_within_precision(again(*inputs), model(*inputs), name)
    assert list(again.state_dict()) == list(model.state_dict())
    with pytest.raises(AssertionError):
        assert_within_precision(again(*inputs), before, name)


@pytest.mark.reference
@pytest.mark.parametrize(
    "name", [name for name in WITH_WEIGHTS if not any(part in name for part in NOT_FOR_TODAYS_TORCH)]
)
def test_tuned_file_gives_the_same_in_torch(name, archives, example, tune, tmp_path):
    inputs, target = example(name), tmp_path / Path(name).name
    model = tune(jitkit.load(archives / name), inputs)
    model.save(target, inputs)
    for mobile in {False, name.endswith(".ptl")}:
        assert_within_precision(load_in_torch(target, mobile)(*inputs), model(*inputs), name)


@pytest.mark.reference
@pytest.mark.parametrize("name", ["gru", "embedding"])
def test_part_of_the_sweep(name, tmp_path):
    assert max(gap for row in sweep(name, tmp_path).values() for gap in row.values()) < TOLERANCE


def test_code_extra_files_and_version_survive_training(archives, inputs_of, entries_of, tune, tmp_path):
    loaded = read(archives / "labelled.pt")
    loaded.source_file.write(tune(loaded.module, inputs_of("labelled.pt")), tmp_path / "out.pt", "é record")
    before, after = entries_of(archives / "labelled.pt"), entries_of(tmp_path / "out.pt")
    changed = {entry.partition("/")[0] for entry in before if before[entry] != after[entry]}
    assert (changed, after.keys() - before.keys()) == ({"data"}, {"extra/jitkit.json"})
    assert read(tmp_path / "out.pt").metadata == "é record"


def test_tensors_are_aligned_for_libtorch(archives, tmp_path):
    jitkit.load(archives / "small_residual_traced.pt").save(tmp_path / "out.pt")
    data = (tmp_path / "out.pt").read_bytes()
    with zipfile.ZipFile(tmp_path / "out.pt") as archive:
        offsets = [info.header_offset for info in archive.infolist() if "/data/" in info.filename]
        assert archive.testzip() is None
    assert {(start + 30 + sum(struct.unpack_from("<HH", data, start + 26))) % 64 for start in offsets} == {0}


def test_tied_weights_are_one_parameter_and_are_saved_tied(archives, inputs_of, tune, tmp_path):
    tune(jitkit.load(archives / "tied.pt"), inputs_of("tied.pt")).save(tmp_path / "out.pt")
    again = jitkit.load(tmp_path / "out.pt")
    assert again.fc.weight is again.embedding.weight


def test_weights_that_the_user_unties_are_saved_apart(archives, tmp_path):
    model = jitkit.load(archives / "tied.pt")
    model.fc.weight = nn.Parameter(torch.randn(6, 4))
    model.save(tmp_path / "out.pt")
    assert_close(read_tensors(tmp_path / "out.pt"), dict(model.state_dict()))


def test_expanded_tensor_whose_elements_came_to_differ_gets_room(archives, tmp_path):
    model = jitkit.load(archives / "views.pt")
    model.spread.copy_(torch.tensor([1.0, 2.0, 3.0]))
    model.save(tmp_path / "out.pt")
    assert_close(read_tensors(tmp_path / "out.pt"), dict(model.state_dict()))


@pytest.mark.parametrize("load", [jitkit.load, pytest.param(load_in_torch, marks=pytest.mark.reference)])
def test_state_is_saved_as_calls_have_left_it(load, archives, tmp_path):
    model, x = jitkit.load(archives / "stateful.pt"), torch.ones(1, 4)
    model(x)
    assert [finding.code for finding in model.save(tmp_path / "out.pt").findings] == ["state_saved"]
    assert_close(load(tmp_path / "out.pt")(x), model(x))
    model = jitkit.load(archives / "language.pt")
    model.remember(10)
    model.save(tmp_path / "out.pt")
    assert load(tmp_path / "out.pt").remember(1) == model.remember(1) == 18


@pytest.mark.parametrize("load", [jitkit.load, pytest.param(load_in_torch, marks=pytest.mark.reference)])
@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("fixed_view.pt", "fc"),
        ("small_residual_scripted.pt", "fc"),
        ("small_residual_frozen.pt", "linear_0"),
        ("mobile.ptl", "linear_1"),
        ("int8_dynamic.pt", "2._packed_params._packed_params"),
        ("int8_static.ptl", "linear_0"),
    ],
)
def test_new_head_is_saved_with_the_shapes_that_follow_it(name, head, load, archives, inputs_of, tmp_path):
    loaded, x = read(archives / name), inputs_of(name)[0][:1]
    old, width = loaded.module.get_submodule(head).weight.shape
    tensors = {f"{head}.weight": torch.randn(5, width) / 4, f"{head}.bias": torch.zeros(5)}
    loaded = loaded.source_file.resize_head(loaded.module, tensors, old, 5)
    loaded.source_file.write(loaded.module, tmp_path / name, None)
    assert loaded.module(x).shape == (1, 5)
    again = load(tmp_path / name, True) if load is load_in_torch and name.endswith("l") else load(tmp_path / name)
    assert_close(again(x), loaded.module(x))


def test_new_head_is_saved_in_the_oldest_layout(archives, tmp_path):
    model, x = jitkit.load(archives / "old" / "traced_1_0.pt"), torch.randn(2, 1, 4, 4)
    model.fc.weight, model.fc.bias = nn.Linear(32, 7).parameters()
    model.save(tmp_path / "out.pt", x)
    assert_close(jitkit.load(tmp_path / "out.pt")(x), model(x))


@pytest.mark.parametrize("name", ["small_residual_traced.pt", "small_residual_scripted.pt"])
def test_plain_linear_can_take_the_place_of_a_stored_one(name, archives, inputs_of, tmp_path):
    model = jitkit.load(archives / name)
    model.fc = nn.Linear(8, 2)
    model.save(tmp_path / "out.pt", inputs_of(name))
    assert_close(jitkit.load(tmp_path / "out.pt").fc.weight, model.fc.weight)


@pytest.mark.parametrize(
    ("name", "layer", "problem"),
    [
        ("pool", nn.AdaptiveMaxPool2d(1), "pool is now a AdaptiveMaxPool2d"),
        ("more", nn.Linear(1, 1), "more has been added"),
    ],
)
def test_module_that_no_longer_fits_its_file_is_refused(name, layer, problem, archives, tmp_path):
    model = jitkit.load(archives / "small_residual_traced.pt")
    setattr(model, name, layer)
    with pytest.raises(JitkitError, match=problem):
        model.save(tmp_path / "out.pt")
    assert not (tmp_path / "out.pt").exists()


def test_parametrized_weight_is_saved_as_it_is_computed(archives, tmp_path):
    model = jitkit.load(archives / "small_residual_traced.pt")
    nn.utils.parametrize.register_parametrization(model.fc, "weight", nn.Softplus())
    model.save(tmp_path / "out.pt")
    assert_close(read_tensors(tmp_path / "out.pt")["fc.weight"], model.fc.weight.detach())


def test_large_tensors_are_read_and_checked_by_other_threads(crafted):
    weight = torch.randn(600, 600)
    path = crafted("return x", parameters={"weight": weight})
    assert torch.equal(read(path).module.weight, weight)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(JitkitError, match="checksum"):
        read(path)


def test_weight_beyond_half_precision_is_refused(archives, tmp_path):
    loaded = read(archives / "half.pt")
    loaded.module.fc.bias.data.fill_(1e6)
    with pytest.raises(JitkitError, match="beyond the range"):
        loaded.source_file.write(loaded.module, tmp_path / "out.pt", None)


def test_xnnpack_file_is_saved_with_plain_operators(archives, entries_of, tmp_path):
    saved = jitkit.load(archives / "old" / "xnnpack_1_8.pt").save(tmp_path / "out.pt")
    assert "xnnpack_unpacked" in [finding.code for finding in saved.findings]
    assert not any(b"xnnpack" in data or b"prepacked" in data for data in entries_of(tmp_path / "out.pt").values())
