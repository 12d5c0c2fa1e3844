"""Each fast path against the plain result."""

import random
import signal
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, TensorDataset

import jitkit
from jitkit.core.autograd import backward_nodes
from jitkit.core.state import state_of
from jitkit.speed.graph_cache import GraphCache
from jitkit.speed.prefix import cuts, holds
from jitkit.speed.products import OneDnnProducts
from jitkit.speed.small_maps import dense_convolution, depthwise_convolution, pixel_convolution
from jitkit.speed.tracing import trace
from jitkit.training import feature_cache
from jitkit.training.checkpoint import read_checkpoint
from tests.support.samples import DIGITS, bars_split, onnx_file
from tests.support.text_samples import encoder_file, sentences, table_file, tokenizer_file

pytestmark = pytest.mark.filterwarnings("ignore:The model starts near chance")


@pytest.mark.parametrize("depthwise", [False, True])
def test_matrix_products_equal_conv2d_and_its_gradients(depthwise):
    draw = random.Random(0).randint
    for _ in range(60):
        kernel, stride, padding = ((draw(low, high), draw(low, high)) for low, high in ((1, 5), (1, 3), (0, 3)))
        size = [max(draw(1, 6), k - 2 * p) for k, p in zip(kernel, padding, strict=True)]
        channels = draw(1, 4)
        shapes = ((draw(1, 3), channels, *size), (channels, 1 if depthwise else channels, *kernel), (channels,))
        tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        ours = (depthwise_convolution if depthwise else dense_convolution)(*tensors, stride, padding)
        theirs = functional.conv2d(*tensors, stride, padding, groups=channels if depthwise else 1)
        direction = torch.randn_like(theirs)
        torch.testing.assert_close(*((y, *torch.autograd.grad(y, tensors, direction)) for y in (ours, theirs)))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w, b: functional.linear(x, w, b).relu_(),
        lambda x, w, b: x @ w.T.contiguous() + b,
        lambda x, w, b: torch.addmm(b, x[0], w.T),
        lambda x, w, b: torch.ops.aten.linear.default(x[..., ::2], w[:, ::2]) * b,
    ],
)
def test_products_in_onednn_equal_torchs_with_two_derivatives(layer):
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((2, 150, 128), (120, 128), (120,))]

    def results(y):
        first = torch.autograd.grad(y.square().mean(), tensors, create_graph=True)
        return y, *first, *torch.autograd.grad(sum(each.square().sum() for each in first), tensors)

    with OneDnnProducts():
        ours = layer(*tensors)
    assert any(node.name() == "_LinearBackward" for node in backward_nodes([ours]))
    for actual, expected in zip(results(ours), results(layer(*tensors)), strict=True):
        assert (actual - expected).abs().max() <= 1e-5 * expected.abs().max()


def test_a_kernel_of_one_pixel_equals_conv2d():
    tensors = torch.randn(3, 4, 1, 1), torch.randn(5, 4, 1, 1), torch.randn(5)
    torch.testing.assert_close(pixel_convolution(*tensors, (1, 1), (0, 0)), functional.conv2d(*tensors))


def test_bf16_keeps_the_rewrites(tmp_path):
    path, settings = every_rewrite_file(tmp_path / "m.onnx"), {"epochs": 2, "batch_size": 16, "lr": 1e-4}
    low = jitkit.fit(jitkit.load(path), bars_split(), precision="bf16", checkpoint_dir=tmp_path, **settings)
    assert set(REWRITES) <= set(read_checkpoint(tmp_path).choices["fast paths"])
    assert low.epochs[1].loss == pytest.approx(
        jitkit.fit(jitkit.load(path), bars_split(), **settings).epochs[1].loss, rel=0.05
    )


def every_rewrite_file(path):
    text = """g (float[N, 1, 8, 8] x) => (float[N, 4] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w1) b = Relu(a) c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
        d = BatchNormalization(c, scale, bias, mean, var)
        e = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(d, w2, b2) f = Tanh(e)
        h = Conv<pads = [2, 2, 2, 2], group = 64>(f, w3) i = Flatten(h) y = Gemm(i, w4)
    }"""
    norm = {"scale": (64,), "bias": (64,), "mean": (64,), "var": torch.ones(64).numpy()}
    small = (torch.randn(64, 64, 3, 3) / 10).numpy()
    return onnx_file(path, text, w1=(64, 1, 3, 3), w2=small, b2=(64,), w3=(64, 1, 5, 5), w4=(256, 4), **norm)


REWRITES = ["pooling before ReLU", "channels last", "small maps as matrix products"]
CACHED = ["frozen layers cached for training", "frozen layers cached for validation"]


@pytest.mark.parametrize(
    ("settings", "paths"),
    [
        ({}, REWRITES),
        ({"lora": 2}, REWRITES),
        ({"head_only": True}, REWRITES + CACHED),
        ({"freeze": "w1"}, REWRITES + CACHED),
        ({"head_only": True, "augment": "flip"}, REWRITES + CACHED[1:]),
        ({"head_only": True, "cache_mb": 0}, REWRITES),
    ],
)
def test_a_fast_run_equals_the_plain_one(tmp_path, settings, paths):
    path = every_rewrite_file(tmp_path / "m.onnx")
    fast, plain = jitkit.load(path), jitkit.load(path)
    settings = {"epochs": 2, "batch_size": 16, "optimizer": "sgd", "lr": 1e-3, "normalize": "unit", **settings}
    history = jitkit.fit(fast, bars_split(), checkpoint_dir=tmp_path, **settings)
    expected = jitkit.fit(plain, bars_split(), fast=False, **settings)
    assert [name for name in read_checkpoint(tmp_path).choices["fast paths"] if "oneDNN" not in name] == paths
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
    assert history.best.val_loss == pytest.approx(expected.best.val_loss, rel=1e-4)


def test_dropout_after_the_cached_layers_stays_random():
    fast, plain = jitkit.load(DIGITS), jitkit.load(DIGITS)
    for model in (fast, plain):
        settings = {"epochs": 2, "batch_size": 16, "optimizer": "sgd", "lr": 1e-3, "normalize": "unit"}
        jitkit.fit(model, bars_split(40, side=28), head_only=True, fast=model is fast, **settings)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


class Stored(nn.Module):
    """Counts as code from a file."""

    def __init__(self, code):
        super().__init__()
        self.conv, self.code, self.calls = nn.Conv2d(2, 3, 1), code, 0
        vars(self)["_jitkit"] = state_of(jitkit.load(DIGITS))
        state_of(self).module_types = {Stored}

    def forward(self, x):
        return self.code(self, self.conv(x))


class Straight(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


def counting(module, x):
    module.calls += 1
    return x * module.calls


def writing_through_a_view(module, x):
    x.view(len(x), -1)[:, 0] = 0
    return x


def filling(module, x):
    count = torch.zeros(1)
    count[:] = x.detach().max()
    return x * count.tolist()[0]


@pytest.mark.parametrize(
    "code",
    [
        counting,
        filling,
        lambda m, x: x if x.sum() > 0 else -x,
        lambda m, x: (x, {"rounded": Straight.apply(x)}),
        lambda m, x: x * x.flatten().tolist()[0],
        lambda m, x: x / len(x[x > 0]),
        lambda m, x: x / len(x.relu().nonzero()),
        lambda m, x: x / len(x.round().unique()),
        lambda m, x: x[..., : (x[0, 0, 0] > 0).sum()],
        lambda m, x: x.repeat_interleave((x[:, 0, 0, 0] > 0) + 1, 0),
        lambda m, x: x * float(x.detach().max()),
        lambda m, x: x * m.conv.bias.tolist()[0],
        lambda m, x: x[:, torch.randperm(3).tolist()],
        lambda m, x: x / len(torch.arange((x > 0).sum())),
        lambda m, x: x / functional.one_hot(x.argmax(1)).shape[-1],
        lambda m, x: x / x.tensor_split((x[0, 0, 0] > 0).sum()[None], -1)[0].shape[-1],
        lambda m, x: x * torch.equal(x, x.relu()),
        lambda m, x: SimpleNamespace(scores=x),
    ],
)
def test_what_a_graph_would_get_wrong_is_not_captured(code):
    model = Stored(code)
    assert trace(model, model, (torch.rand(2, 2, 4, 4),)) is None and model.calls == 0


Pair = namedtuple("Pair", "maps pooled")


@pytest.mark.parametrize(
    "code",
    [
        lambda m, x: {"out": x, "aux": [x.mean(1), None], "stride": 8},
        lambda m, x: Pair(x, (x.flatten(1).topk(2)[0], x.repeat_interleave(2, 1))),
        lambda m, x: [x.reshape([*torch.tensor(x.shape)[:2].tolist(), -1])],
    ],
)
def test_nested_outputs_are_rewritten_and_keep_their_gradients(code):
    model, x = Stored(code), torch.randn(2, 2, 4, 4)
    graphs = GraphCache(model, model)
    graphs.prepare((torch.randn(2, 2, 4, 4),), 100)
    (ours, structure), (theirs, expected) = (pytree.tree_flatten(run(x)) for run in (graphs, model))
    assert "channels last" in graphs.rewrites and structure == expected

    def results(leaves):
        tensors = list(filter(torch.is_tensor, leaves))
        loss = sum(each.view(-1).square().sum() for each in tensors)
        return tensors, torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(results(ours), results(theirs))


def branches_file(path):
    """Two inputs, and two heads with a frozen layer each, of which the second comes after the first head."""
    text = """g (float[N, 2, 6, 6] x, float[N, 3] extra) => (float[N, 2, 4, 4] maps, float[N, 3] y) {
        a = Conv(x, w1) b = Relu(a) maps = Conv(b, head1)
        c = Conv(b, w2) d = Flatten(c) e = Relu(d) f = Gemm(e, head2) y = Add(f, extra)
    }"""
    shapes = {"w1": (4, 2, 3, 3), "head1": (2, 4, 1, 1), "w2": (2, 4, 3, 3), "head2": (8, 3)}
    return onnx_file(path, text, **shapes)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, *others = super().__getitem__(index)
        return x + torch.randn_like(x), *others


@pytest.mark.parametrize(("kind", "passes"), [(TensorDataset, range(4, 8)), (Noisy, [0])])
def test_a_loaders_frozen_layers_run_once_for_samples_that_come_again(tmp_path, monkeypatch, kind, passes):
    torch.manual_seed(0)
    path, calls = branches_file(tmp_path / "m.onnx"), []
    loader = DataLoader(kind(torch.randn(34, 2, 6, 6), torch.randn(34, 3), torch.randn(34, 3)), 8, shuffle=True)

    def loss(outputs, targets):
        return outputs[0].view(len(targets), -1).square().mean() + functional.mse_loss(outputs[1], targets)

    def counted(halves, *others):
        good = holds(halves, *others)
        assert [shape for shape, _ in halves.rows] == [(3,), (4, 4, 4), (8,)]
        halves.prefix.register_forward_hook(lambda *_: calls.append(1))
        return good

    monkeypatch.setattr(feature_cache, "holds", counted)
    settings = {"loss": loss, "freeze": ["w1", "w2"], "epochs": 4, "optimizer": "sgd", "lr": 1e-3}
    fast, plain = jitkit.load(path), jitkit.load(path)
    history, expected = (jitkit.fit(model, loader, fast=model is fast, **settings) for model in (fast, plain))
    assert len(calls) in passes
    assert [epoch.loss for epoch in history.epochs] == pytest.approx([epoch.loss for epoch in expected.epochs], 1e-5)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())


@pytest.mark.parametrize("epochs_before", [0, 1, 4])
def test_a_loaders_cache_is_the_same_after_resuming(tmp_path, monkeypatch, epochs_before):
    path = branches_file(tmp_path / "m.onnx")
    loader = DataLoader(TensorDataset(torch.randn(34, 2, 6, 6), torch.randn(34, 3), torch.randn(34, 3)), 8, True)

    def by_place(halves, *others):
        """As vector instructions may round the end of a batch in another way."""
        good = holds(halves, *others)
        error = 1 + torch.arange(8)[:, None] * 1e-5
        halves.prefix.register_forward_hook(lambda _, inputs, features: (*features[:2], features[2] * error))
        return good

    class Stop(jitkit.Progress):
        def step(self, epoch, step, steps):
            if (epoch, step) == (epochs_before + 1, 1):
                signal.raise_signal(signal.SIGINT)

    def fit(**more):
        settings = {"freeze": ["w1", "w2"], "epochs": 6, "optimizer": "sgd", "lr": 1e-3, "accumulate": 2}
        model = jitkit.load(path)
        jitkit.fit(model, loader, loss=lambda y, t: y[0].mean() + functional.mse_loss(y[1], t), **settings, **more)
        return model.state_dict()

    monkeypatch.setattr(feature_cache, "holds", by_place)
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint_dir=tmp_path, progress=Stop())
    assert CACHED[0] in read_checkpoint(tmp_path).choices["fast paths"]
    torch.testing.assert_close(fit(checkpoint_dir=tmp_path, resume=True), fit(), rtol=0, atol=0)


def test_a_tensor_that_a_trained_weight_fills_is_not_cached_though_it_starts_at_zero():
    def code(module, x):
        shift = torch.zeros(3, 1, 1)
        shift[:2] = module.shift
        return x + shift

    model, x = Stored(code).requires_grad_(False), torch.randn(2, 2, 4, 4)
    model.shift = nn.Parameter(torch.zeros(2, 1, 1))
    [halves] = cuts(trace(model, model, (x,)), [model.shift])
    nn.init.ones_(model.shift)
    torch.testing.assert_close(halves.rest(*halves.prefix(x)), model(x))


def test_a_map_that_several_trained_convolutions_read_is_cached_once():
    model, x = Stored(lambda m, x: (m.left(x), m.right(x))).requires_grad_(False), torch.randn(2, 2, 4, 4)
    model.left, model.right = nn.Conv2d(3, 1, 1), nn.Conv2d(3, 1, 3)
    graph = GraphCache(model, model).graph((x,))
    halves = cuts(graph, [*model.left.parameters(), *model.right.parameters()])[0]
    assert len(halves.rows) == 1 and holds(halves, graph, (x,))


def test_a_step_that_writes_into_a_feature_stays_behind_its_readers():
    def code(module, x):
        scores = module.head(x)
        x.mul_(2)
        return scores, x.sum(1)

    model, x = Stored(code).requires_grad_(False), torch.randn(2, 2, 4, 4)
    model.head = nn.Conv2d(3, 1, 1)
    [halves] = cuts(trace(model, model, (x,)), list(model.head.parameters()))
    torch.testing.assert_close(halves.rest(*halves.prefix(x)), model(x))


def test_frozen_layers_of_a_text_model_with_several_inputs_are_cached(tmp_path):
    path, data = encoder_file(tmp_path / "m.onnx", length=12), tmp_path / "d.csv"
    tokenizer_file(tmp_path / "tokenizer.json")
    table_file(data, ("text", "label"), sentences(40))
    settings = {
        "new_head": True,
        "freeze": ["table", "kinds", "positions"],
        "epochs": 2,
        "batch_size": 16,
        "optimizer": "sgd",
        "lr": 0.01,
    }
    fast, plain = jitkit.load(path), jitkit.load(path)
    history = jitkit.fit(fast, data, checkpoint_dir=tmp_path, **settings)
    expected = jitkit.fit(plain, data, fast=False, **settings)
    assert set(CACHED) <= set(read_checkpoint(tmp_path).choices["fast paths"])
    assert history.epochs[1].loss == pytest.approx(expected.epochs[1].loss, rel=1e-5)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())


def test_a_hook_is_never_left_out():
    model = jitkit.load(DIGITS)
    assert trace(model, model, (torch.rand(2, 1, 28, 28),)) is not None
    model.fc.register_forward_hook(lambda module, inputs, output: None)
    assert trace(model, model, (torch.rand(2, 1, 28, 28),)) is None


@pytest.mark.parametrize(("code", "rewritten"), [(writing_through_a_view, False), (lambda m, x: x.view(2, -1), True)])
def test_views_keep_their_meaning(code, rewritten):
    model, x = Stored(code), torch.rand(2, 2, 4, 4)
    graphs = GraphCache(model, model)
    graphs.prepare((x,), 100)
    assert bool(graphs.rewrites) == rewritten
    torch.testing.assert_close(graphs(x), model(x))


def test_compile_gets_the_captured_graph_and_keeps_the_result(tmp_path, monkeypatch):
    compiled, compile_ = [], torch.compile
    # The eager backend traces as the others do, and needs no C++ compiler.
    monkeypatch.setattr(torch, "compile", lambda f, **options: compiled.append(f) or compile_(f, backend="eager"))
    path = every_rewrite_file(tmp_path / "m.onnx")
    models = jitkit.load(path), jitkit.load(path)
    for model in models:
        jitkit.fit(model, bars_split(40), epochs=1, batch_size=16, optimizer="sgd", lr=1e-3, compile=model is models[0])
    assert [isinstance(graph, torch.fx.GraphModule) for graph in compiled] == [True]
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=1e-4, atol=1e-5)
