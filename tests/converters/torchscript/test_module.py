import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import jitkit
from jitkit_converters.torchscript.description import describe
from jitkit_converters.torchscript.reader import read, read_tensors
from tests.support.architectures import ARCHITECTURES


@pytest.mark.parametrize("form", ["traced", "scripted"])
@pytest.mark.parametrize("name", ["small_residual", "lstm", "transformer"])
def test_tree_and_state_dict_are_the_originals(name, form, archives):
    model, original = jitkit.load(archives / f"{name}_{form}.pt"), ARCHITECTURES[name].build(seed=5)
    assert list(model.state_dict()) == list(original.state_dict())
    assert [path for path, _ in model.named_modules()] == [path for path, _ in original.named_modules()]
    model.load_state_dict(original.state_dict(), assign=True)
    inputs = ARCHITECTURES[name].inputs(2)
    assert_close(model(*inputs), original(*inputs))


@pytest.mark.parametrize(
    "name", ["lstm_traced.pt", "lstm_scripted.pt", "casting.pt", "preprocessing_frozen.pt", "half.pt"]
)
def test_double_reaches_literals_and_constants(name, archives, inputs_of):
    model, x = jitkit.load(archives / name), inputs_of(name)[0].float()
    single = model(x)
    assert_close(model.double()(x.double()), single.double(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["cuda.pt", "lstm_traced.pt", "preprocessing_frozen.pt", "int8_static.pt"])
def test_moving_to_a_device_reaches_literals_and_constants(name, archives, inputs_of):
    assert read(archives / name).module.to("meta")(inputs_of(name)[0].to("meta")).is_meta


@pytest.mark.gpu
def test_trace_from_the_cpu_runs_on_a_gpu(archives, inputs_of):
    (x,) = inputs_of("casting.pt")
    output = jitkit.load(archives / "casting.pt", "cuda")(x.cuda())
    assert_close(output.cpu(), jitkit.load(archives / "casting.pt")(x))


@pytest.mark.parametrize("name", ["lstm_scripted.pt", "small_residual_frozen.pt", "tied.pt", "int8_dynamic.pt"])
def test_deep_copy_trains_apart(name, archives, inputs_of, tune):
    model, inputs = jitkit.load(archives / name), inputs_of(name)
    before = model(*inputs)
    twin = tune(copy.deepcopy(model), inputs)
    assert torch.equal(model(*inputs), before)
    assert not torch.allclose(twin(*inputs), before)


def test_state_from_an_earlier_call_can_be_copied(archives):
    model, x = jitkit.load(archives / "stateful.pt"), torch.ones(1, 4)
    model(x)
    assert_close(copy.deepcopy(model)(x), model(x))


def test_hooks_fire_for_each_call_of_a_traced_module(archives, inputs_of):
    model, seen = jitkit.load(archives / "tied.pt"), []
    model.act.register_forward_hook(lambda module, inputs, output: seen.append(output))
    model(*inputs_of("tied.pt"))
    assert len(seen) == 2
    assert_close(seen[1], seen[0].tanh())


def test_a_global_hook_sees_the_calls_that_the_original_makes(archives, inputs_of):
    models, calls = (jitkit.load(archives / "small_residual_scripted.pt"), ARCHITECTURES["small_residual"].build()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls[-1].append(type(module).__name__)):
        for model in models:
            calls.append([])
            model(*inputs_of("small_residual_scripted.pt"))
    assert len(calls[0]) > 5 and calls[0][:-1] == calls[1][:-1]


def test_assigned_submodule_is_called_wherever_the_old_one_was(archives, inputs_of):
    model, (tokens,) = jitkit.load(archives / "tied.pt"), inputs_of("tied.pt")
    model.act = nn.Identity()
    assert_close(model(tokens), model.embedding.weight[tokens] @ model.embedding.weight.T)


def test_containers_can_be_indexed(archives):
    model = jitkit.load(archives / "language.pt")
    assert [type(step).__name__ for step in model.steps] == ["ReLU", "Tanh"]
    assert list(model.named) == ["lambda", "from", "a b"]
    model.steps[-1] = nn.Identity()
    assert model.chosen(torch.tensor(5.0), 1) == 5
    assert model.layers[0].in_features == 4


@pytest.mark.parametrize("name", ["small_residual_scripted.pt", "transformer_traced.pt", "size_arithmetic.pt"])
def test_export_keeps_the_batch_free(name, archives, inputs_of):
    model, (x,) = jitkit.load(archives / name), inputs_of(name)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    more = torch.cat([x, x])
    assert_close(program.module()(more), model(more))


def test_compiler_captures_a_trace_whole(archives, inputs_of):
    model, inputs = jitkit.load(archives / "small_residual_traced.pt"), inputs_of("small_residual_traced.pt")
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(*inputs), model(*inputs))


def test_method_named_like_one_of_nn_module_leaves_that_alone(crafted):
    model = read(crafted("return (self).eval()", members="def eval(self) -> int:\n  return 7")).module
    assert (model.eval(), model(None), model.eval_()) == (model, 7, 7)


def test_signature_has_traced_shapes_and_the_keys_of_a_dict(archives):
    (tokens,) = read(archives / "transformer_traced.pt").signature.inputs
    assert (tokens.name, tokens.dtype, tokens.shape) == ("tokens", torch.int64, ("batch", 7))
    assert [each.name for each in read(archives / "labelled.pt").signature.outputs] == ["logits", "features"]


def test_description_needs_no_runnable_model(crafted):
    path = crafted("return ops.other.thing(torch.relu(torch.relu(x)))", parameters={"weight": torch.ones(2, 3)})
    described = describe(path)
    assert described.operators == {"aten::relu": 2, "other::thing": 1}
    assert described.methods == ("forward(x: Tensor) -> Tensor",)
    assert [(each.name, each.shape, each.trainable) for each in described.tensors] == [("weight", (2, 3), True)]


def test_tensors_are_read_by_their_names(archives):
    path = archives / "small_residual_traced.pt"
    assert_close(read_tensors(path), dict(ARCHITECTURES["small_residual"].build().state_dict()))
