"""Opsets that onnxruntime does not load, training mode, and what the table promises."""

import inspect

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from jitkit_converters.onnx.ops import registry
from jitkit_converters.onnx.passes.acceptance import objection
from tests.support.onnx_operator_cases import MICROSOFT, ML, case, fraction, normal

x = normal(2, 3, 4, 3)
row, plane = normal(3), normal(3, 4)
matrix = normal(5, 36)


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        (case("Add", 1, x, row, broadcast=1, axis=1), x + row[:, None, None]),
        (case("Sub", 6, x, row, broadcast=1), x - row),
        (case("Mul", 6, x, plane, broadcast=1, axis=1), x * plane[..., None]),
        (case("Less", 1, x, 0.5, broadcast=1, axis=1), x < 0.5),
        (case("PRelu", 6, x, row), torch.where(x < 0, x * row[:, None, None], x)),
        (case("Cast", 1, x, to="INT32"), x.int()),
        (case("Reshape", 1, x, shape=[0, -1]), x.flatten(1)),
        (case("Concat", 1, x, x), torch.cat([x, x], 1)),
        (case("Split", 1, x, [1.0, 2.0], axis=1), x[:, :1]),
        (case("Tile", 1, x, 2.0, 1.0), x.repeat(1, 2, 1, 1)),
        (case("Pad", 1, x, paddings=[0, 0, 1, 2, 0, 0, 3, 4]), F.pad(x, (2, 4, 1, 3))),
        (case("Gemm", 6, x, matrix, 1.0, transB=1, broadcast=1), x.flatten(1) @ matrix.T + 1),
        (case("Upsample", 1, x, height_scale=2.0, width_scale=1.0), x.repeat_interleave(2, 2)),
        (case("GroupNormalization", 18, x, [2.0], [1.0], num_groups=1), F.group_norm(x, 1) * 2 + 1),
        (case("LRN", 1, torch.ones(1, 3, 1), size=2, alpha=2.0, beta=1.0), 1 / torch.tensor([[[3.0], [3.0], [2.0]]])),
        (case("Scale", 1, x, scale=2.0), 2 * x),
    ],
    ids=lambda value: "" if isinstance(value, torch.Tensor) else str(value),
)
def test_old_operator_follows_the_rules_of_its_opset(item, expected):
    torch.testing.assert_close(item.call()[0], expected)


@pytest.mark.parametrize("opset", [6, 9, 15])
def test_batch_normalization_trains_as_torchs_layer(opset):
    layer = nn.BatchNorm2d(3, momentum=0.25)
    mean, var = torch.zeros(3), torch.ones(3)
    (y,) = case("BatchNormalization", opset, x, layer.weight, layer.bias, mean, var, momentum=0.75).call(training=True)
    torch.testing.assert_close((y, mean, var), (layer(x), layer.running_mean, layer.running_var))


@pytest.mark.parametrize("training", [False, True])
def test_training_mode_uses_the_batch_and_moves_statistics_only_in_training(training):
    mean, var = normal(3), fraction(3)
    before = mean.clone()
    y, running_mean, _ = case("BatchNormalization", 15, x, row, row, mean, var, training_mode=1, results=3).call(
        training=training
    )
    torch.testing.assert_close(y, F.batch_norm(x, None, None, row, row, training=True))
    torch.testing.assert_close(running_mean, 0.9 * before + 0.1 * x.mean((0, 2, 3)))
    torch.testing.assert_close(mean, running_mean if training else before)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("fed", [None, False, True])
def test_dropout_follows_the_module_unless_it_is_fed_a_mode(training, fed):
    y, mask = case("Dropout", 13, torch.ones(4000), 0.75, fed, results=2).call(training=training)
    drops = training if fed is None else fed
    assert mask.float().mean().item() == pytest.approx(0.25 if drops else 1, rel=1e-6, abs=0.03)
    torch.testing.assert_close(y, mask * (4.0 if drops else 1.0))


@pytest.mark.parametrize(
    ("item", "mean", "deviation"),
    [
        (case("RandomNormal", 1, shape=[9000], mean=3.0, scale=2.0), 3, 2),
        (case("RandomNormalLike", 1, torch.empty(9000), mean=3.0, scale=2.0), 3, 2),
        (case("RandomUniform", 1, shape=[9000], low=2.0, high=8.0), 5, 3**0.5),
        (case("RandomUniformLike", 1, torch.empty(9000), low=2.0, high=8.0), 5, 3**0.5),
        (case("Bernoulli", 15, torch.full((9000,), 0.8)), 0.8, 0.4),
        (case("Multinomial", 7, torch.tensor([[1.0, 4.0]]).log(), sample_size=9000), 0.8, 0.4),
    ],
    ids=str,
)
def test_random_operator_has_the_moments_of_its_distribution(item, mean, deviation):
    drawn = item.call()[0].float()
    assert [drawn.mean().item(), drawn.std().item()] == pytest.approx([mean, deviation], rel=0.04)


@pytest.mark.parametrize(
    ("item", "named"),
    [
        (case("Resize", 13, x, coordinate_transformation_mode="sideways"), "sideways"),
        (case("Resize", 18, x, antialias=1), "antialias"),
        (case("Cast", 13, x, to=onnx.TensorProto.STRING), "to=string"),
        (case("LSTM", 14, x, x, x, activations=["Sigmoid", "Tanh", "Gelu"]), "Gelu"),
        (case("Attention", 1, x, x, num_heads=1, do_rotary=1, domain=MICROSOFT), "do_rotary"),
        (case("LinearRegressor", 1, x, coefficients=[1.0], post_transform="PROBIT", domain=ML), "PROBIT"),
    ],
    ids=str,
)
def test_attribute_value_that_is_not_implemented_is_objected_to_by_name(item, named):
    assert named in objection(item.operator, len(item.inputs), item.attributes)


@pytest.mark.parametrize(
    "item",
    [
        case("Attention", 23, x, x, x, torch.zeros(4, 1)),
        case("LinearClassifier", 1, plane, coefficients=[1.0] * 4, classlabels_ints=[0, 1], domain=ML),
        case("LinearRegressor", 1, plane, coefficients=[1.0] * 8, domain=ML),
        case("LinearRegressor", 1, plane, coefficients=[1.0] * 8, intercepts=[1.0], targets=2, domain=ML),
    ],
    ids=str,
)
def test_shapes_that_have_no_single_meaning_are_an_error(item):
    with pytest.raises((ValueError, RuntimeError), match=r"one column|shape"):
        item.call()


@pytest.mark.parametrize(("mode", "expected"), [("TF", [2, 1, 1]), ("IDF", [5, 7, 3]), ("TFIDF", [10, 7, 3])])
def test_weights_of_n_grams_are_in_the_order_of_the_pool(mode, expected):
    pool = {"pool_int64s": [1, 2, 3], "weights": [3.0, 5.0, 7.0], "ngram_indexes": [2, 0, 1], "ngram_counts": [0]}
    lengths = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0}
    assert case("TfIdfVectorizer", 9, [1, 2, 2, 3], mode=mode, **pool, **lengths).call()[0].tolist() == expected


def test_second_registration_of_a_version_is_refused():
    with pytest.raises(ValueError, match="twice"):
        registry.op("Relu", since=1)(torch.relu)


def test_every_version_takes_the_attributes_and_has_the_defaults_of_its_schema():
    problems = []
    for schema in onnx.defs.get_all_schemas_with_history():
        operator = registry.find(schema.domain, schema.name, schema.since_version)
        if operator is None:
            continue
        taken = inspect.signature(operator.function).parameters
        for name, attribute in schema.attributes.items():
            if name not in taken:
                problems += [] if name in ("consumed_inputs", "pool_strings") else [(schema.name, name)]
            elif attribute.default_value.name and taken[name].default is not None:
                default = onnx.helper.get_attribute_value(attribute.default_value)
                default = (
                    "forward" if default == b"foward" else default.decode() if isinstance(default, bytes) else default
                )
                default = pytest.approx(default, rel=1e-6, abs=0) if isinstance(default, float | list) else default
                if taken[name].default != default and default != "bilinear":
                    problems.append((schema.name, name, default))
    assert problems == []
