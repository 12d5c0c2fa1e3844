import json
import math
import traceback
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import jitkit
from jitkit_converters.errors import UnsupportedError
from jitkit_converters.torchscript.reader import read
from tests.support.torchscript_sweep import behaviour, gap

FOLDER = Path(__file__).parents[3] / "fixtures" / "torchscript"
NAMES = sorted(path.name for path in FOLDER.glob("*.pt*") if path.name != "expected.pt")
OLD_NAMES = sorted(path.stem for path in FOLDER.glob("old/*.json"))


@pytest.mark.parametrize("name", NAMES)
def test_every_method_gives_what_the_original_module_gave(name, archives, expected):
    model = jitkit.load(archives / name)
    tolerance = 2e-3 if name == "half.pt" else 1e-5
    for method, arguments, result in expected["calls"][name]:
        actual = getattr(model, method)(*arguments)
        for got, wanted in zip(tree_leaves(actual), tree_leaves(result), strict=True):
            if isinstance(wanted, torch.Tensor):
                assert_close(got, wanted, atol=tolerance, rtol=tolerance, msg=lambda text, at=method: f"{at}: {text}")
            else:
                assert (type(got), got) == (type(wanted), wanted), method


@pytest.mark.parametrize("form", ["traced", "scripted"])
@pytest.mark.parametrize("name", ["small_residual", "lstm", "transformer"])
def test_training_mode_and_gradients_equal_the_original(name, form, archives, expected):
    inputs, original = expected["training"][name]
    seen = behaviour(jitkit.load(archives / f"{name}_{form}.pt"), inputs)
    assert max(gap(seen[key], original[key]) for key in ("eval", "train", "gradients")) < 1e-5


@pytest.mark.parametrize("name", OLD_NAMES)
def test_old_file_gives_what_its_own_torch_gave(name, archives):
    recorded = json.loads((archives / "old" / f"{name}.json").read_text())
    output = jitkit.load(archives / "old" / name)(torch.tensor(recorded["input"]))
    assert_close(output, torch.tensor(recorded["output"]))


@pytest.mark.parametrize(
    ("body", "last_version", "before", "after"),
    [
        ("torch.div(torch.tensor([7, -7]), 2)", 3, [3, -3], [3.5, -3.5]),
        ("torch.div_(torch.tensor([7., -7.]), 2)", 3, [3.5, -3.5], [3.5, -3.5]),
        ("torch.is_floating_point(torch.full([1], 7))", 4, True, False),
    ],
)
def test_operator_keeps_the_meaning_of_its_version(body, last_version, before, after, crafted):
    for version, wanted in ((last_version, before), (last_version + 1, after)):
        result = read(crafted(f"return {body}", version=version)).module(None)
        assert torch.as_tensor(result).tolist() == wanted


def test_raised_errors_keep_their_type_and_text(archives):
    model = jitkit.load(archives / "language.pt")
    with pytest.raises(ValueError, match="-2 is negative"):
        model.insist(-2)
    with pytest.raises(AssertionError, match="one is not allowed"):
        model.insist(1)


def test_named_tuple_keeps_its_fields(archives):
    assert jitkit.load(archives / "language.pt").objects(torch.ones(2, 4))._fields == ("best", "count")


def test_traceback_shows_the_translated_line(archives):
    with pytest.raises(RuntimeError) as raised:
        jitkit.load(archives / "labelled.pt")(torch.ones(1, 9))
    assert "linear(input, weight, bias)" in "".join(traceback.format_exception(raised.value))


def test_literals_that_python_spells_otherwise(crafted):
    low, odd, number = read(crafted("return (-inf, nan, 1.-2.j)")).module(None)
    assert (low, math.isnan(odd), number) == (-math.inf, True, 1 - 2j)


SCALAR_CASES = [
    ("torch.pow(x, 3)", 2, "8.0"),
    ("torch.pow(x, 0.5)", -2.5, "nan"),
    ("torch.endswith(x, 'b', 0, -1)", "ab", "True"),
    ("torch.startswith(x, 'ab', 0, -1)", "ab", "True"),
    ("torch.find(x, 'b', 0, -2)", "abc", "1"),
]


@pytest.mark.parametrize(("call", "x", "result"), SCALAR_CASES)
def test_builtin_that_differs_from_pythons(call, x, result, crafted):
    assert repr(read(crafted(f"return {call}")).module(x)) == result


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("call", "x", "result"), SCALAR_CASES)
def test_torch_agrees_on_the_builtins_that_differ_from_pythons(call, x, result):
    call = call.replace("torch.", "x.").replace("(x, ", "(") if isinstance(x, str) else call
    unit = torch.jit.CompilationUnit(f"def f(x: {type(x).__name__}):\n  return {call}\n")
    assert repr(unit.f(x)) == result


def test_integers_of_a_32_bit_quantized_tensor_keep_their_range(crafted):
    model = read(crafted("return torch.int_repr(torch.quantize_per_tensor(x, 0.5, 0, 14))")).module
    assert_close(model(torch.tensor([500.0])), torch.tensor([1000], dtype=torch.int32))


def test_variables_may_have_the_names_that_generated_code_uses(crafted):
    body = "lib = torch.add(x, 1)\ncall, range0, __x = lib, lib, lib\nv_lib = torch.mul(__x, call)\nreturn v_lib"
    assert read(crafted(body)).module(2) == 9


def test_arguments_called_step_or_batch_size_can_be_passed_by_keyword(crafted):
    members = "def count(self, batch_size: int, step: int, input: int):\n  return [batch_size, step, input]"
    assert read(crafted("return x", members=members)).module.count(input=3, step=2, batch_size=1) == [1, 2, 3]


def test_all_missing_operators_are_named_at_once_with_their_package(crafted):
    with pytest.raises(UnsupportedError, match="Install torch_scatter") as raised:
        read(crafted("return torch.made_up(ops.torch_scatter.scatter_max(x))"))
    assert raised.value.missing == ("aten::made_up", "torch_scatter::scatter_max")


def test_custom_operator_works_once_it_is_registered(crafted):
    path = crafted("return ops.jitkit_test.triple(x)")
    with pytest.raises(UnsupportedError, match="jitkit_test::triple"):
        read(path)
    library = torch.library.Library("jitkit_test", "DEF")
    library.define("triple(Tensor x) -> Tensor")
    library.impl("triple", lambda x: x * 3, "CompositeImplicitAutograd")
    assert read(path).module(torch.ones(1)).item() == 3


def test_file_from_optimize_for_inference_is_explained(crafted):
    with pytest.raises(UnsupportedError, match="optimize_for_inference"):
        read(crafted("return torch.conv2d(x, ops.prim.ConstantMKLDNNTensor())"))


@pytest.mark.parametrize("norm_first", [False, True])
def test_fused_encoder_layer_equals_torchs_and_has_gradients(norm_first, crafted):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=norm_first).eval()
    weights = dict(zip("abcdijklefgh", (each.detach() for each in layer.parameters()), strict=True))
    names = [f"self.{name}" for name in "abcdefghijkl"]
    arguments = ", ".join(
        [*names[:4], "True", str(norm_first), "1e-5", *names[4:], "torch.lt(torch.select(x, 2, 0), -1), 1"]
    )
    model = read(
        crafted(f"return torch._transformer_encoder_layer_fwd(x, 8, 2, {arguments})", parameters=weights)
    ).module
    x = torch.randn(3, 5, 8)
    assert_close(model(x), layer(x, src_key_padding_mask=x[..., 0] < -1))
    model(x).square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
