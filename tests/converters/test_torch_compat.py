"""Each private name and patch of torch does its job. One that is only imported fails on import when it goes."""

import ast
import importlib
import io
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.overrides import TorchFunctionMode

from jitkit_converters import torch_compat as compat
from jitkit_converters.export.nodes import BOOKKEEPING

aten = torch.ops.aten
ROOT = Path(__file__).parents[2]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def traced(function, x=None):
    x = torch.ones(4, 3) if x is None else x
    return export(Function(function), (x,), dynamic_shapes=({0: Dim.AUTO},), strict=False)


def targets(program):
    return [node.target for node in program.graph.nodes]


def private_names(source):
    """Private or experimental names that are reached from `torch`, and the private attributes of its objects."""
    owners = (nn.Module(), torch.ones(1), aten.add.Tensor, torch.ones(1).untyped_storage())
    attributes = {name for owner in owners for name in dir(owner) if re.match("_[a-z]", name)}
    tree = ast.parse(source)
    # A class that inherits nothing may name its own attributes as it likes.
    heirs = {each for node in ast.walk(tree) if getattr(node, "bases", None) for each in ast.walk(node)}
    for node in ast.walk(tree):
        paths = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
        elif isinstance(node, ast.Attribute):
            paths = [ast.unparse(node)]
            is_own = ast.unparse(node.value) == "self" and (node not in heirs or node.attr not in dir(owners[0]))
            if node.attr in attributes and not is_own:
                yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            yield from {getattr(node.args[1], "value", None)} & attributes
        pattern = r"(torch|aten|nn|fx)\b[\w.]*\.(_[A-Za-z]|experimental)|unittest|.*\.node\.(hint|expr|shape_env)$"
        yield from (path for path in paths if re.match(pattern, path))


@pytest.mark.parametrize(
    "source",
    [
        "from torch.utils import _pytree",
        "import torch._dynamo",
        "from torch.fx.experimental.proxy_tensor import make_fx",
        "from unittest.mock import patch",
        "aten._unsafe_view.default",
        "part._buffers",
        "class Own(Base):\n def names(self): return self._modules",
        "getattr(target, '_schema', None)",
        "size.node.hint",
    ],
)
def test_the_scan_finds_a_private_name(source):
    assert list(private_names(source))


@pytest.mark.parametrize("package", ["converters/jitkit_converters", "jitkit"])
def test_no_private_name_stands_elsewhere(package):
    files = [path for path in (ROOT / package).rglob("*.py") if "torch_compat" not in path.parts]
    found = {str(path.relative_to(ROOT)): set(private_names(path.read_text())) for path in files}
    assert found
    assert {path: names for path, names in found.items() if names} == {}


def test_whatever_is_defined_there_is_named_here():
    trees = [ast.parse(Path(module.__file__).read_text()) for module in (compat.patches, compat.private)]
    tops = [node for tree in trees for node in tree.body]
    assigned = [each for node in tops if isinstance(node, ast.Assign | ast.AnnAssign) for each in ast.walk(node)]
    names = {each.id for each in assigned if type(each) is ast.Name and type(each.ctx) is ast.Store} - {"aten"}
    names |= {node.name for node in tops if hasattr(node, "name")}
    used = set(re.findall(r"compat\.(\w+)", Path(__file__).read_text()))
    assert {name for name in names if not name.startswith("_")} - used == set()


def test_private_operators_are_those_that_torch_calls():
    seen, x = set(), torch.ones(2, 3, 4)

    class Dispatches(compat.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function)
            return function(*args, **(kwargs or {}))

    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval()
    with Dispatches(), torch.no_grad():
        layer(x)
        nn.functional.scaled_dot_product_attention(x[None], x[None], x[None])
        nn.utils.rnn.pack_padded_sequence(x, [2, 1, 1])
        x @ x[0].T
    assert {compat.ENCODER_LAYER, compat.CPU_FLASH_ATTENTION, compat.PACK_PADDED, compat.UNSAFE_VIEW} <= seen
    assert compat.PACK_PADDED in compat.PACKING
    assert "running_mean" in [each.name for each in compat.schema_of(compat.BATCH_NORM_NO_TRAINING).arguments]
    with pytest.raises(RuntimeError, match="said so"):
        compat.ASSERT_ASYNC(torch.tensor(False), "said so")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("bias", [None, torch.arange(5.0)])
def test_onednn_gives_the_linear_layer(bias):
    x, weight = torch.randn(2, 3, 4), torch.randn(5, 4)
    torch.testing.assert_close(compat.onednn_linear(x, weight, bias), nn.functional.linear(x, weight, bias))


def test_the_operators_that_graphs_are_searched_for_by_name_exist():
    names = {*BOOKKEEPING, "_assert_async", "_convolution", "_local_scalar_dense", "_safe_softmax", "_to_copy"}
    names |= {"_native_batch_norm_legit", "_native_batch_norm_legit_functional", "_unsafe_index", "_unsafe_view"}
    assert [name for name in names if not hasattr(aten, name)] == []


def test_the_tables_are_those_that_a_module_reads():
    module, weight, mean = nn.Module(), nn.Parameter(torch.ones(1)), torch.zeros(1)
    child = compat.own_modules(module)["a"] = nn.Module()
    compat.own_parameters(child)["weight"] = weight
    compat.own_buffers(child)["mean"] = mean
    child.register_buffer("mask", torch.ones(1), persistent=False)
    assert list(module.state_dict()) == ["a.weight", "a.mean"]
    assert getattr(getattr(module, compat.MODULES)["a"], compat.PARAMETERS) == {"weight": weight}
    assert compat.non_persistent_buffers(child) == {"mask"}
    assert compat.fetch(module, ("a", "weight")) is weight
    assert compat.fetch(module, ("a", "mean")) is child.__getstate__()[compat.BUFFERS]["mean"] is mean


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_each_kind_of_hook_is_seen(kind):
    module = nn.ReLU()
    with getattr(module, f"register_{kind}_hook")(print):
        assert compat.has_hooks(module)
        assert compat.hook_count(module) == 1
        assert list(compat.forward_pre_hooks(module).values()) == [print] * (kind == "forward_pre")
        assert compat.forward_of(module) is module
    assert not compat.has_hooks(module)
    assert compat.forward_of(module) == module.forward
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert compat.forward_of(module) is module


def test_a_call_that_does_more_than_forward_is_not_passed_by(monkeypatch):
    class Calling(nn.ReLU):
        def __call__(self, x):
            return -x

    own, compiled, plain = Calling(), nn.ReLU(), nn.ReLU()
    compiled.compile(backend="eager")
    assert [compat.forward_of(each) for each in (own, compiled, abs)] == [own, compiled, abs]
    monkeypatch.setattr(nn.Module, "__call__", Calling.__call__)
    assert compat.forward_of(plain) is plain


def test_the_compiler_is_the_module_that_is_imported_ahead():
    assert importlib.import_module(compat.COMPILER_MODULE).reset


def test_a_module_learns_that_its_parent_is_converted():
    class Moving(compat.MovingModule):
        def _jitkit_move(self, convert):
            self.plain = convert(torch.ones(1))

    assert nn.Sequential(Moving()).double()[0].plain.dtype == torch.float64


def test_views_writes_and_shared_memory():
    x = torch.ones(4)
    view, before = x[1:], compat.version_of(x)
    view.add_(1)
    assert compat.view_base(view) is x
    assert compat.version_of(x) == before + 1
    assert compat.shares_memory(x, view)
    assert not compat.shares_memory(x, x.clone())


def test_operators_tell_their_names_and_schemas():
    op = aten.add_.Tensor
    assert (compat.op_name(op), compat.overload_name(op)) == ("add_", "Tensor")
    assert compat.find_schema(op).is_mutable
    assert compat.find_schema(max) is None
    assert isinstance(torch.ops.higher_order.cond, compat.HigherOrderOperator)
    overloads = compat.dispatcher_overloads("aten", "add")
    assert overloads["Tensor"] is aten.add.Tensor
    assert "str" not in overloads


def test_trees():
    tree = {"a": [1, "b"]}
    assert compat.tree_flatten(tree) == (compat.tree_leaves(tree), compat.tree_structure(tree))
    assert compat.tree_flatten_with_path(tree)[0][0][0][0] == compat.MappingKey("a")
    assert compat.tree_map(str, tree) == compat.tree_map_only(int, str, tree) == {"a": ["1", "b"]}


def test_modes_see_calls_unless_they_are_switched_off():
    seen, x = [], torch.ones(1)

    class Dispatches(compat.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args)

    class Calls(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)

    with Dispatches(), Calls():
        with compat.DisableTorchFunction():
            x.neg()
        with compat.eagerly():
            x.abs()
    assert seen == [aten.neg.default]


def test_autograd():
    class Own(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)

    x = torch.ones(1, requires_grad=True)
    assert isinstance(Own.apply(x).grad_fn, compat.BackwardCFunction)
    with compat.below_autograd():
        assert (x * 2).grad_fn is None


def test_vmap_is_noticed_and_left():
    def mapped(x):
        assert compat.functorch_is_active()
        assert compat.is_functorch_wrapped(x)
        with compat.eagerly():
            assert not compat.functorch_is_active()
        return x * 2

    assert compat.VMAP_OPERATOR in str(traced(torch.vmap(mapped)).graph)


def test_what_a_traced_function_sees():
    def function(x):
        literal = torch.tensor(2.0)
        assert compat.is_fake(x)
        assert compat.size_hint(x.shape[0]) == 4
        assert compat.size_expr(x.shape[0]).is_Symbol
        assert compat.is_traced_literal(literal)
        assert not compat.is_traced_literal(x)
        return x * literal

    assert [name for name in traced(function).constants if name.startswith(compat.LIFTED_TENSOR)]
    assert not compat.is_fake(torch.ones(1))
    assert aten.neg.default in targets(compat.make_fx(lambda x: -x, pre_dispatch=True)(torch.ones(1)))


def test_shape_guards_are_found_and_dropped():
    program = traced(lambda x: x * 2 if x.shape[0] < 8 and x.shape[0] != 6 else x)
    size = program.graph.find_nodes(op="placeholder")[0].meta["val"].shape[0]
    symbol, x = compat.size_expr(size), torch.ones(6, 3)
    assert not all(guard.subs(symbol, 6) for guard in compat.shape_guards(size))
    names = set(vars(program))
    compat.drop_shape_guards(program, [size], [str(symbol)])
    assert set(vars(program)) == names
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(file).module()
    assert torch.equal(loaded(x), x * 2)
    assert len(loaded(torch.ones(9, 3))) == 9


def test_a_failed_assertion_is_known_by_its_code():
    with pytest.raises(AssertionError) as caught:
        torch._assert(False, "")
    assert caught.traceback[-1].frame.code.raw is compat.ASSERT_CODE


def test_a_module_runs_for_real_in_the_middle_of_its_trace():
    model, x, results = Function(nn.Linear(3, 1)), torch.ones(4, 3), []
    layer, real, call = model.function, dict(model.named_parameters()), nn.Module.__call__

    def hook(*_):
        assert nn.Module.__call__ is not call
        with compat.untraced(model, real), compat.eagerly():
            results.append((nn.Module.__call__, layer.forward(x)))

    with layer.register_forward_hook(hook):
        export(model, (x,), strict=False)
    assert results[0][0] is call
    assert torch.equal(results[0][1], model(x))


def test_another_thread_keeps_the_real_methods_during_a_trace_and_waits_its_turn():
    other, x, seen = nn.Linear(3, 1), torch.ones(4, 3), []

    def enter():
        with compat.exclusive():
            seen.append("entered")

    def function(fake):
        seen.append(pool.submit(other, x).result())
        pool.submit(enter)
        with pytest.raises(TimeoutError):
            pool.submit(int).result(0.05)
        return -fake

    with ThreadPoolExecutor(1) as pool, compat.exclusive(tracing=True):
        graph = torch.fx.symbolic_trace(Function(function)).graph
    assert torch.equal(seen[0], other(x))
    assert seen[1:] == ["entered"]
    assert len(graph.nodes) == 3


def test_work_outside_the_trace_leaves_no_node():
    def function(x):
        with compat.outside_the_trace([x]):
            assert compat.is_fake(x.abs())
        return -x

    assert aten.abs.default not in targets(traced(function))


def test_a_module_is_lent_tensors_and_keeps_its_ties():
    module, lent = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), torch.ones(1, 1)
    own = module[1].weight = module[0].weight
    with compat.with_tensors(module, {"0.weight": lent}):
        assert module[0].weight is module[1].weight is lent
    assert module[1].weight is own


def test_traced_nodes_get_metadata():
    def function(x):
        with torch.fx.traceback.preserve_node_meta(), compat.node_meta(custom={"a": 1}):
            return -x

    (node,) = traced(function).graph.find_nodes(op="call_function", target=aten.neg.default)
    assert node.meta["custom"] == {"a": 1}


def test_tolist_of_a_fake_tensor_is_answered():
    with compat.answering_tolist(lambda fake: [7]):
        program = traced(lambda x: x * x[0, :1].tolist()[0])
    assert program.module()(torch.ones(4, 3)).max() == 7


def test_a_data_dependent_condition_is_answered():
    def function(x):
        return -x if x.sum().item() > 0 else x

    with pytest.raises(RuntimeError) as caught:
        traced(function)
    assert compat.is_data_dependent(caught.value)
    with compat.answering_conditions(lambda condition: True):
        assert aten.neg.default in targets(traced(function))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_a_decomposition_is_replaced_and_put_back():
    layer, x = nn.GRU(3, 5), torch.ones(4, 2, 3)

    def width():
        return export(layer, (x,), strict=False).graph.output_node().args[0][0].meta["val"].shape[-1]

    with compat.replaced_decompositions([aten.gru.input], lambda x, state, *_: (x.clone(), state.clone())):
        assert width() == 3
    assert width() == 5


def test_the_onnx_exporter_calls_the_patched_type_promotion(monkeypatch):
    asked = []
    monkeypatch.setattr(compat.patches, "detect_fake_mode", asked.append)
    with compat.type_promotion_without_new_symbols():
        torch.onnx.export(traced(torch.neg), dynamo=True, optimize=False, verbose=False)
    assert asked
