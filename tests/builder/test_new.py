import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import jitkit
from jitkit.builder.parsing import ACTIVATIONS
from tests.support.data_fuzzing import fuzz_layers
from tests.support.samples import run_json

SEEDED = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def test_sizes_are_inferred_and_no_layer_is_added():
    network = jitkit.new("input 3x28x28, flatten, dense 27, dense 18")
    assert [type(layer) for layer in network] == [nn.Flatten, nn.Linear, nn.Linear]
    assert [tuple(p.shape) for p in network.parameters()] == [(27, 2352), (27,), (18, 27), (18,)]


@pytest.mark.parametrize(
    "layers",
    [
        ["input 1x8x8", "conv 4 3 stride 2 padding 1", "relu"],
        "Input 1 x 8 x 8;  Conv2d 4 3x3 2 1\nReLU,",
        "input 1x8x8, conv padding=same channels=4 stride=2, relu",
    ],
)
def test_spellings_give_the_same_model(layers):
    assert repr(jitkit.new(layers).conv1) == repr(nn.Conv2d(1, 4, 3, 2, 1))


def test_lenet_has_the_parameters_of_lenet_5():
    assert sum(parameter.numel() for parameter in jitkit.new("lenet").parameters()) == 61_706


def test_stacked_lstms_pass_on_all_steps_and_end_with_the_last():
    network, x = jitkit.new("input 6x3, lstm 5, lstm 4"), torch.rand(2, 6, 3)
    torch.testing.assert_close(network(x), network.lstm2.lstm(network.lstm1.lstm(x)[0])[1][0][0])


SMALL = st.integers(1, 4)
WINDOW = st.builds("{}x{} stride {} padding {}".format, SMALL, SMALL, SMALL, st.integers(0, 1))
ANYWHERE = st.sampled_from([*ACTIVATIONS, "batchnorm", "dropout 0.1", "leakyrelu", "softmax", "logsoftmax"])
SPATIAL = st.builds("{} {}".format, st.sampled_from(["conv 3", "maxpool", "avgpool"]), WINDOW) | st.just("globalpool")


@SEEDED
@given(st.tuples(SMALL, st.integers(4, 20), st.integers(4, 20)), st.lists(SPATIAL | ANYWHERE, max_size=5))
def test_inferred_shapes_are_those_that_torch_gives(shape, body):
    try:
        network = jitkit.new([f"input {'x'.join(map(str, shape))}", *body, "flatten", "dense 2"]).eval()
    except jitkit.JitkitError as error:
        assert "larger than its input" in str(error) or "more than half" in str(error)
        return
    x = torch.rand(2, *shape)
    for name, layer in network.named_children():
        x = layer(x)
        assert x.shape[1:] == network.output_shapes[name]
    assert len(network) == len(body) + 2


def test_garbled_lists_give_a_plan_or_a_refusal():
    assert set(fuzz_layers(runs=800, seed=0)) == {"read", "refused"}


@pytest.mark.parametrize(("init", "deviation"), [("xavier", (2 / 400) ** 0.5), ("kaiming", (2 / 100) ** 0.5)])
def test_random_inits_have_their_published_spread(init, deviation):
    layer = jitkit.new("input 100, dense 300", init=init).dense1
    assert layer.weight.std().item() == pytest.approx(deviation, rel=0.02)
    assert not layer.bias.any()


@pytest.mark.parametrize(("init", "output"), [(0.5, 1.5), ("constant:2", 6), ("constant:1,10", 13)])
def test_constant_inits(init, output):
    assert jitkit.new("input 3, dense 1", init=init)(torch.ones(1, 3)).item() == output


def test_the_seed_alone_decides_the_weights():
    state = torch.get_rng_state()
    first, again, other = (jitkit.new("input 3, dense 2", seed=seed).dense1.weight for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("input 1x28x28, dense 10", r"Layer 2 \('dense 10'\) needs a flat input, but gets 1x28x28. Put flatten"),
        ("input 784, conv 8", "Layer 2 .* needs channels x height x width, but gets 784"),
        ("input 1x8x8, maxpool 2, conv 4 5", "Layer 3 .* kernel of 5x5, which is larger than its input of 1x4x4"),
        ("input 1x8x8, lstm 4", "needs steps x features, but gets 1x8x8"),
        ("input 4, dnese 2", "Did you mean dense"),
        ("input 4, dense", "lacks its units"),
        ("input 4, dense 0", "whole number from 1"),
        ("input 4, dense 2 relu", "no use for 'relu'. Commas go between layers"),
        ("input 4, dropout 1.5", "from 0 to below 1"),
        ("dense 4, relu", "Start with the shape"),
        ("input 999999, dense 999999", "Layer 2 .* past 1,000,000,000 parameters"),
    ],
)
def test_a_mistake_names_the_layer_and_the_shapes(layers, message):
    with pytest.raises(jitkit.JitkitError, match=message):
        jitkit.new(layers)


EVERYTHING = (
    "input 2x9x9, conv 4 padding same, batchnorm, relu, maxpool, avgpool 2 1, gelu, silu, hardswish, elu, relu6, "
    "softplus, globalpool, flatten, dropout, dense 5, batchnorm, leakyrelu 0.2, tanh, sigmoid, dense 3, logsoftmax"
)


@pytest.mark.parametrize("suffix", [".pt", ".onnx", ".pt2"])
@pytest.mark.parametrize("layers", [EVERYTHING, "input 5x3, lstm 4, dense 2, softmax"], ids=["cnn", "lstm"])
def test_the_written_file_equals_the_module_and_keeps_its_parameters(tmp_path, layers, suffix):
    target = tmp_path / f"fresh{suffix}"
    assert run_json("new", layers, "-o", target, "--init", "xavier")["output"] == str(target)
    network, model = jitkit.new(layers, init="xavier").eval(), jitkit.load(target)
    x = torch.rand(7, *network.input_shape)
    torch.testing.assert_close(model(x), network(x))
    assert sum(p.numel() for p in model.parameters()) == sum(p.numel() for p in network.parameters())
    if layers == EVERYTHING:
        assert not torch.equal(model.train()(x), model(x))


@pytest.mark.parametrize("seed", [2**64, 2**70, -(2**63) - 1])
def test_a_seed_beyond_64_bits_is_explained(seed):
    with pytest.raises(jitkit.JitkitError, match="64 bits"):
        jitkit.new("input 1x2x2, flatten, dense 2", seed=seed)
