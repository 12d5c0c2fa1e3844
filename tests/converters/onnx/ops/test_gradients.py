from dataclasses import replace

import pytest
import torch

from jitkit_converters.onnx.ops.registry import OPERATORS
from tests.support.onnx_operator_cases import FLOAT_CASES, QUANTIZED_CASES, case, fraction, normal

BEYOND_ONNXRUNTIME = [
    case("Expm1", 29, normal(3)),
    case("Log1p", 29, fraction(3)),
    case("CumProd", 26, normal(2, 3), 1, exclusive=1, reverse=1),
    case("Cast", 13, normal(3), to=11),
    case("CastLike", 15, normal(3), normal(1)),
    case("Range", 11, 0.3, 2.0, 0.5),
    case("Gemm", 29, normal(2, 3, 4), normal(3, 2), normal(4, 1), transA=1),
    case("ScatterND", 29, normal(3, 2), [[1], [1]], normal(2, 2), reduction="mean"),
    case("BatchNormalization", 15, normal(4, 3, 2), normal(3), normal(3), normal(3), fraction(3), training_mode=1),
    case("Attention", 23, normal(1, 2, 3, 4), normal(1, 1, 3, 4), normal(1, 1, 3, 2), normal(3, 3), results=4),
]
WITHOUT_GRADIENT = """
And ArgMax ArgMin Bernoulli BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor ConstantOfShape Equal EyeLike
Greater GreaterOrEqual ImageDecoder IsInf IsNaN Less LessOrEqual MelWeightMatrix Multinomial NonMaxSuppression NonZero
Not Or RandomNormal RandomNormalLike RandomUniform RandomUniformLike Shape Size TfIdfVectorizer Xor
"""
CONTAINERS = ("Sequence", "Optional", "ZipMap")


def floats_of(item):
    fixed = item.operator.static + item.operator.statistics
    return [
        i for i, value in enumerate(item.inputs) if i not in fixed and value is not None and value.is_floating_point()
    ]


def with_inputs(item, positions, values):
    given = dict(zip(positions, values, strict=True))
    return replace(item, inputs=tuple(given.get(i, value) for i, value in enumerate(item.inputs)))


DIFFERENTIABLE = [
    item for item in FLOAT_CASES + BEYOND_ONNXRUNTIME if floats_of(item) and item.name not in WITHOUT_GRADIENT.split()
]


@pytest.mark.parametrize("item", DIFFERENTIABLE, ids=str)
def test_gradient_equals_finite_differences(item):
    statistics, positions = item.operator.statistics, floats_of(item)
    item = with_inputs(item, statistics, [item.inputs[i].double() for i in statistics])

    def function(*values):
        return tuple(
            result.double() for result in with_inputs(item, positions, values).call() if result.is_floating_point()
        )

    inputs = [item.inputs[i].double().requires_grad_() for i in positions]
    # These two give float32 whatever they are given, in which a smaller step is lost.
    steps = {"eps": 1e-3, "atol": 1e-3} if item.name in ("Scaler", "Normalizer") else {}
    assert torch.autograd.gradcheck(function, inputs, **steps, fast_mode=True, check_undefined_grad=False)


def test_every_operator_has_its_gradient_checked_or_has_none():
    checked = {(item.domain, item.name) for item in DIFFERENTIABLE + QUANTIZED_CASES}
    rest = {name for _, name in OPERATORS.keys() - checked if not any(part in name for part in CONTAINERS)}
    assert rest == set(WITHOUT_GRADIENT.split())


def test_gradient_passes_through_sequences_and_optionals():
    def through(name, *inputs, **attributes):
        return OPERATORS["", name][max(OPERATORS["", name])].function(*inputs, **attributes)

    def function(x):
        rows = through("SequenceErase", through("SplitToSequence", x, keepdims=0), 0)
        rows = through("SequenceInsert", rows, through("SequenceAt", rows, -1).square(), 0)
        return through("ConcatFromSequence", through("OptionalGetElement", through("Optional", rows)), axis=0)

    assert torch.autograd.gradcheck(function, normal(3, 2).double().requires_grad_())


@pytest.mark.parametrize("softcap", [0.0, 2.0])
@pytest.mark.parametrize("results", [1, 4])
def test_query_that_sees_no_key_gives_zeros_and_finite_gradients(softcap, results):
    q, k, v = (normal(1, 2, 2, 4).requires_grad_() for _ in range(3))
    y = case("Attention", 23, q, k, v, [[False, False], [True, True]], softcap=softcap, results=results).call()[0]
    assert y[:, :, 0].eq(0).all()
    assert all(gradient.isfinite().all() and gradient.any() for gradient in torch.autograd.grad(y.sum(), [q, k, v]))


@pytest.mark.parametrize(
    ("name", "attributes"),
    [("ReduceL2", {}), ("LpNormalization", {}), ("GlobalLpPool", {}), ("LpPool", {"kernel_shape": [2]})],
)
def test_norm_of_zeros_has_a_finite_gradient(name, attributes):
    x = torch.zeros(1, 2, 4, requires_grad=True)
    case(name, 13, x, **attributes).call()[0].sum().backward()
    assert x.grad.isfinite().all()
