import copy
import io
import json
import os
import random
import zipfile

import pytest
import torch
from torch import nn

import jitkit
from jitkit.core.state import state_of
from tests.support.conversions import Function, assert_same, images


def network():
    torch.manual_seed(0)
    layers = {"conv": nn.Conv2d(1, 2, 3), "norm": nn.BatchNorm2d(2), "drop": nn.Dropout(0.5), "fc": nn.Linear(8, 3)}
    return Function(
        lambda self, x: self.fc(self.drop(self.norm(self.conv(x))).view(len(x), 8)).view(len(x), 3), **layers
    )


def export(module, path, *inputs, decomposed=False, **options):
    program = torch.export.export(module, inputs, **options)
    torch.export.save(program.run_decompositions() if decomposed else program, path, extra_files={"note": "kept"})
    return path


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return export(network().eval(), tmp_path_factory.mktemp("pt2") / "model.pt2", images(1))


def edited(source, target, ending, change):
    with zipfile.ZipFile(source) as before, zipfile.ZipFile(target, "w") as after:
        for name in before.namelist():
            after.writestr(name, change(before.read(name)) if name.endswith(ending) else before.read(name))
    return target


def in_json(change):
    def rewrite(data):
        change(content := json.loads(data))
        return json.dumps(content)

    return rewrite


def assert_trains_alike(model, original):
    x = images(6)
    for each in (model, original):
        torch.manual_seed(1)
        each.train()(x).square().sum().backward()
    for name, parameter in original.named_parameters():
        torch.testing.assert_close(model.get_parameter(name).grad, parameter.grad, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.norm.running_var, original.norm.running_var)
    assert_same(model.eval()(x), original.eval()(x))


def test_a_program_of_one_sample_trains_like_its_module_at_any_batch(exported):
    model = copy.deepcopy(jitkit.load(exported))
    assert not model.training and set(model.state_dict()) == set(network().state_dict())
    assert_trains_alike(model, network())
    assert [finding.code for finding in model.findings] == ["batch_repaired"]


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_program_exported_in_training_follows_the_mode_and_is_saved_in_eval(tmp_path, decomposed):
    model = jitkit.load(export(network().train(), tmp_path / "model.pt2", images(2), decomposed=decomposed))
    assert "exported_in_training" in [finding.code for finding in model.findings]
    assert_trains_alike(model, network())
    model.save(tmp_path / "saved.pt2")
    x = images(2)
    assert_same(torch.export.load(tmp_path / "saved.pt2").module()(x), model(x))


def test_a_dropout_that_is_on_beside_layers_in_eval_mode_stays_on(tmp_path):
    module = Function(lambda self, x: nn.functional.dropout(self.body(x), 0.5, True), body=network()).eval()
    model, x = jitkit.load(export(module, tmp_path / "model.pt2", images(6))), images(6)
    assert [finding.code for finding in model.findings if "batch" not in finding.code] == ["dropout_left_on"]
    outputs = []
    for each in (module, model, torch.export.load(model.save(tmp_path / "saved.pt2").path).module()):
        torch.manual_seed(0)
        outputs.append(each(x))
    assert_same(outputs[1:], outputs[:1] * 2)


def test_a_fixed_batch_norm_does_not_hide_training_mode(tmp_path):
    module = network().train()
    module.norm.eval()
    model, x = jitkit.load(export(module, tmp_path / "model.pt2", images(6))), images(6)
    assert_same(model(x), module.eval()(x))


def test_saving_changes_only_the_weights(tmp_path, exported):
    model, x = jitkit.load(exported), images(1)
    nn.init.normal_(model.fc.weight)
    model.save(tmp_path / "tuned.pt2")
    extra = {"note": ""}
    assert_same(torch.export.load(tmp_path / "tuned.pt2", extra_files=extra).module()(x), model(x))
    assert extra == {"note": "kept"}
    with zipfile.ZipFile(exported) as before, zipfile.ZipFile(tmp_path / "tuned.pt2") as after:
        old, new = ({name.partition("/")[2]: each.read(name) for name in each.namelist()} for each in (before, after))
    assert sum(new[name] != old[name] for name in old if "serialization_id" not in name) == 1


def test_a_new_head_runs_and_is_saved(tmp_path, exported):
    model, x = jitkit.load(exported), images(1)
    state = state_of(model)
    state.loaded = state.loaded.source_file.resize_head(
        model, {"fc.weight": torch.randn(5, 8), "fc.bias": torch.ones(5)}, 3, 5
    )
    assert model(images(4)).shape == (4, 5) and model.signature.outputs[0].shape == (1, 5)
    model.save(tmp_path / "tuned.pt2")
    assert_same(torch.export.load(tmp_path / "tuned.pt2").module()(x), model(x))


def test_branches_keywords_ties_and_free_axes(tmp_path):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.scale = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(4)
            self.second.weight = self.first.weight

        def forward(self, x, *, shift, factor):
            with torch.no_grad():
                peak, _ = x.max(1)
            y = torch.cond(x.sum() > 0, lambda x: self.first(x), lambda x: x.cos(), (x,))
            return {
                "y": self.second(y) * self.scale + shift * factor,
                "parts": (peak, *x.reshape(x.shape[0] * 2, -1).split(1, 1)),
            }

    module, free = Mixed(), {"x": {0: torch.export.Dim("n")}, "shift": None, "factor": None}
    keywords = {"shift": torch.randn(4), "factor": 2.0}
    model = jitkit.load(export(module, tmp_path / "model.pt2", torch.randn(3, 4), kwargs=keywords, dynamic_shapes=free))
    assert model.first.weight is model.second.weight
    assert [(spec.name, spec.shape) for spec in model.signature.inputs][:2] == [("x", ("batch", 4)), ("shift", (4,))]
    for x in (torch.rand(7, 4), -torch.rand(1, 4)):
        assert_same(model(x, **keywords), module(x, **keywords))
    with pytest.raises(jitkit.JitkitError, match=r"exported for factor=2\.0"):
        model(x, shift=x[0], factor=3.0)
    with pytest.raises(jitkit.JitkitError, match=r"shape \[any, 4\], not \[2, 5\]"):
        model(torch.ones(2, 5), **keywords)


def test_a_length_that_equals_the_batch_size_stays_fixed(tmp_path):
    module = Function(lambda self, x: sum(x[:, step] for step in range(x.shape[1])))
    model = jitkit.load(export(module, tmp_path / "model.pt2", torch.randn(2, 2, 3)))
    x = torch.randn(5, 2, 3)
    assert_same(model(x), x.sum(1))
    with pytest.raises(jitkit.JitkitError, match=r"shape \[any, 2, 3\]"):
        model(torch.randn(2, 4, 3))


def test_half_precision_trains_in_float32_and_is_saved_as_it_was(tmp_path):
    x = torch.randn(2, 4).half()
    model = jitkit.load(export(nn.Linear(4, 2).half(), tmp_path / "half.pt2", x))
    assert (model.weight.dtype, model(x).dtype, model(x.float()).dtype) == (torch.float32, torch.float16, torch.float32)
    model.save(tmp_path / "saved.pt2")
    before, after = (torch.export.load(tmp_path / name).state_dict for name in ("half.pt2", "saved.pt2"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def pickled(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("place", ["samples", "weight", "object", "guard", "size", "range"])
def test_content_that_torch_would_run_is_refused_unrun(tmp_path, exported, place):
    mark = tmp_path / "ran"
    code = f"__import__('os').mkdir({str(mark)!r})"
    sizes = {"s": {"as_expr": {"expr_str": f"Max({code!r})"}}}
    ending, change = {
        "samples": ("sample_inputs/model.pt", lambda _: pickled(MakesFolder(mark))),
        "weight": ("weights_config.json", in_json(lambda c: c["config"]["fc.bias"].update(use_pickle=True))),
        "object": ("weights_config.json", in_json(lambda c: c["config"]["fc.bias"].update(path_name="custom_obj_0"))),
        "guard": ("models/model.json", in_json(lambda p: p.update(guards_code=[code]))),
        "size": ("models/model.json", in_json(lambda p: p["graph_module"]["graph"].update(sym_int_values=sizes))),
        "range": ("models/model.json", in_json(lambda p: p["range_constraints"].update({code: {}}))),
    }[place]
    with pytest.raises(jitkit.JitkitError, match="None of it was run"):
        jitkit.load(edited(exported, tmp_path / "bad.pt2", ending, change))
    assert not mark.exists()


@pytest.mark.parametrize("text", ["S('len')(S('chr')(65))", "Max('len', 1)", "IndexedBase(s0)['len(())']"])
def test_a_size_cannot_name_a_function_in_a_string(tmp_path, exported, text):
    change = in_json(lambda program: program["range_constraints"].update({text: {}}))
    with pytest.raises(jitkit.JitkitError, match="not mere arithmetic"):
        jitkit.load(edited(exported, tmp_path / "bad.pt2", "models/model.json", change))


def test_operators_that_reach_outside_or_are_unknown_are_all_named(tmp_path, exported):
    targets = ["torch.ops.aten.from_file.default", "os.system", "torch.ops.mine.special.default"]

    def retarget(program):
        for node, target in zip(program["graph_module"]["graph"]["nodes"], targets, strict=False):
            node["target"] = target

    with pytest.raises(jitkit.UnsupportedError) as refusal:
        jitkit.load(edited(exported, tmp_path / "bad.pt2", "models/model.json", in_json(retarget)))
    assert refusal.value.missing == ("aten.from_file.default", "os.system", "mine.special.default")


def test_names_of_values_stay_text(tmp_path, exported):
    def rename(data):
        return data.replace(b'"conv2d"', json.dumps("x\nraise SystemExit #").encode())

    x = images(1)
    assert_same(jitkit.load(edited(exported, tmp_path / "odd.pt2", "model.json", rename))(x), network().eval()(x))


def test_a_flipped_weight_byte_is_noticed(tmp_path, exported):
    data = bytearray(exported.read_bytes())
    data[data.index(network().fc.weight.detach().numpy().tobytes())] ^= 1
    (tmp_path / "bad.pt2").write_bytes(data)
    with pytest.raises(jitkit.JitkitError, match=r"bad\.pt2 is a damaged"):
        jitkit.load(tmp_path / "bad.pt2")


@pytest.mark.parametrize("ending", ["models/model.json", "weights_config.json"])
def test_any_altered_description_gives_a_model_or_a_refusal(tmp_path, exported, ending):
    generator, refused = random.Random(0), 0

    def alter(item):
        while True:
            key = generator.choice(list(item) if isinstance(item, dict) else range(len(item)))
            if not (isinstance(item[key], dict | list) and item[key] and generator.random() < 0.9):
                item[key] = generator.choice([None, -1, 2**40, 1.5, "", "a.b", [], [[]], {}, {"as_int": "x"}, True])
                return
            item = item[key]

    for _ in range(60):
        try:
            jitkit.load(edited(exported, tmp_path / "bad.pt2", ending, in_json(alter)))
        except jitkit.JitkitError:
            refused += 1
    assert 0 < refused < 60


@pytest.mark.parametrize(("off", "trained"), [(["bias"], {"weight"}), (["weight", "bias"], {"weight", "bias"})])
def test_parameters_stay_off_where_only_some_are(tmp_path, off, trained):
    module = nn.Linear(3, 2)
    for name in off:
        module.get_parameter(name).requires_grad_(False)
    model = jitkit.load(export(module, tmp_path / "m.pt2", torch.rand(2, 3)))
    assert {name for name, parameter in model.named_parameters() if parameter.requires_grad} == trained
