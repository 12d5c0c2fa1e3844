import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import jitkit
from jitkit.core.transfer import fits_on_device
from jitkit.training.checkpoint import read_checkpoint
from jitkit.training.optimizers import rate_factor
from jitkit.training.recipe import Recipe
from tests.support.samples import DIGITS, bars, bars_split, changed, mlp_file, mlp_twin, onnx_file, weights_of

pytestmark = pytest.mark.filterwarnings("ignore:The model (starts near|ends at) chance", "ignore:Kept epoch 0")
PLAIN = {"normalize": "unit", "val_fraction": 0}

OPTIMIZERS = {
    "adam": lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.1),
    "adamw": lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.1),
    "sgd": lambda p: torch.optim.SGD(p, 0.01, momentum=0.9, weight_decay=0.1),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 0.01, weight_decay=0.1),
}


def by_hand(path, images, make_optimizer, loss, steps=3, clip=lambda parameters: None):
    weights = {name: nn.Parameter(tensor) for name, tensor in weights_of(jitkit.load(path)).items()}
    optimizer, losses = make_optimizer(list(weights.values())), []
    for _ in range(steps):
        optimizer.zero_grad()
        value = loss(mlp_twin(weights, images / 255))
        value.backward()
        clip(weights.values())
        optimizer.step()
        losses.append(value.item())
    return weights, losses


def assert_same_run(model, history, expected):
    torch.testing.assert_close(dict(model.state_dict()), expected[0], rtol=1e-4, atol=1e-5)
    assert [epoch.loss for epoch in history.epochs] == pytest.approx(expected[1], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "ending"), list(zip(OPTIMIZERS, ["Identity", "Softmax", "LogSoftmax", "Softmax"], strict=True))
)
def test_each_optimizer_equals_a_plain_loop_on_the_logits(tmp_path, name, ending):
    path, (images, labels) = mlp_file(tmp_path / "m.onnx", ending=ending), bars(32)
    model = jitkit.load(path)
    history = jitkit.fit(model, bars_split(32), epochs=3, lr=0.01, optimizer=name, weight_decay=0.1, **PLAIN)
    assert_same_run(
        model, history, by_hand(path, images, OPTIMIZERS[name], lambda z: functional.cross_entropy(z, labels))
    )


def test_accumulating_uneven_weighted_batches_equals_one_batch(tmp_path):
    path, (images, labels), weights = mlp_file(tmp_path / "m.onnx"), bars(31), [1.0, 5.0, 0.5, 2.0]
    model = jitkit.load(path)
    settings = {"class_weights": weights, "label_smoothing": 0.1, "clip_norm": 0.5, "clip_value": 0.05}
    history = jitkit.fit(
        model, bars_split(31), epochs=3, lr=0.1, optimizer="sgd", batch_size=12, accumulate=3, **settings, **PLAIN
    )

    def clip(parameters):
        nn.utils.clip_grad_value_(parameters, 0.05)
        nn.utils.clip_grad_norm_(parameters, 0.5)

    def loss(logits):
        return functional.cross_entropy(logits, labels, torch.tensor(weights), label_smoothing=0.1)

    assert_same_run(model, history, by_hand(path, images, lambda p: torch.optim.SGD(p, 0.1, 0.9), loss, clip=clip))


TARGETS = {
    "one output": (1, "Sigmoid", lambda k: k % 2, functional.binary_cross_entropy_with_logits),
    "several labels": (
        2,
        "Sigmoid",
        lambda k: torch.stack([k % 2, k // 2], 1),
        functional.binary_cross_entropy_with_logits,
    ),
    "regression": (2, "Identity", lambda k: torch.stack([k * 0.3, k * -1.5], 1), functional.mse_loss),
}


@pytest.mark.parametrize("kind", TARGETS)
def test_the_loss_and_the_metric_follow_the_targets(tmp_path, kind):
    outputs, ending, make, loss = TARGETS[kind]
    path, (images, labels) = mlp_file(tmp_path / "m.onnx", outputs, ending), bars(32)
    model, split, targets = (
        jitkit.load(path),
        jitkit.from_arrays(images, make(labels)),
        make(labels).reshape(32, -1).float(),
    )
    history = jitkit.fit(model, split, epochs=3, lr=0.01, **PLAIN)
    assert_same_run(
        model, history, by_hand(path, images, lambda p: torch.optim.Adam(p, 0.01), lambda z: loss(z, targets))
    )
    result, z = jitkit.evaluate(model, split), mlp_twin(model.state_dict(), images / 255)
    if kind == "regression":
        assert (result.accuracy, result.mean_absolute_error) == (None, pytest.approx(float((z - targets).abs().mean())))
    else:
        assert result.accuracy == pytest.approx(float(((z > 0) == targets).float().mean()))


def test_schedules_equal_those_of_torch():
    for name, make in {
        "cosine": lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 30),
        "step": lambda o: torch.optim.lr_scheduler.StepLR(o, 10, 0.1),
    }.items():
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1)
        scheduler = make(optimizer)
        for step in range(30):
            assert rate_factor(Recipe(epochs=6, schedule=name), step, 5) == pytest.approx(scheduler.get_last_lr()[0])
            optimizer.step()
            scheduler.step()


@pytest.mark.parametrize(
    ("settings", "peak"), [({"schedule": "one-cycle"}, 10), ({"schedule": "cosine", "warmup": 1.5}, 15)]
)
def test_a_rate_rises_to_its_peak_and_falls(settings, peak):
    factors = [rate_factor(Recipe(epochs=4, **settings), step, 10) for step in range(40)]
    assert factors[peak] == 1 and 0 < factors[0] < 0.1 and 0 < factors[-1] < 0.1
    assert factors[: peak + 1] == sorted(factors[: peak + 1]) and factors[peak:] == sorted(factors[peak:], reverse=True)


def test_a_given_rate_is_constant_at_batches_of_256_and_otherwise_small_data_gets_small_batches(tmp_path):
    def recipe(**settings):
        return jitkit.fit(jitkit.load(mlp_file(tmp_path / "m.onnx")), bars_split(1500), epochs=1, **settings).recipe

    given, picked = recipe(lr=0.01), recipe()
    assert (given.schedule, given.batch_size, picked.schedule, picked.batch_size) == ("constant", 256, "one-cycle", 32)


def test_the_default_rate_does_not_wreck_a_model_that_is_already_good(shared):
    digits = jitkit.load_data(shared / "data" / "mnist" / "t10k-images-idx3-ubyte.gz").train
    model, few, others = jitkit.load(DIGITS), digits.subset(slice(300)), digits.subset(slice(300, 1300))
    before = jitkit.evaluate(model, others, normalize="unit").accuracy
    jitkit.fit(model, few, epochs=2)
    assert jitkit.evaluate(model, others).accuracy > before - 0.01


def test_the_seed_alone_decides_the_result():
    def trained(seed):
        model = jitkit.load(DIGITS)
        torch.rand(next(noise))
        state = torch.get_rng_state()
        jitkit.fit(
            model, bars_split(40, side=28), epochs=1, batch_size=16, seed=seed, augment="shift,flip", normalize="unit"
        )
        assert torch.equal(state, torch.get_rng_state())
        return model

    noise = itertools.count(1)
    first = weights_of(trained(1))
    assert not changed(trained(1), first) and changed(trained(2), first)


def test_the_start_is_kept_when_training_harms_and_patience_stops(tmp_path):
    model, (images, labels) = jitkit.load(mlp_file(tmp_path / "m.onnx")), bars(64)
    # The better the model learns the training labels, the worse it does on these.
    val, states = jitkit.from_arrays(images, (labels + 1) % 4), []
    jitkit.fit(model, val, lr=0.03, batch_size=16, normalize="unit")
    settings = {"epochs": 9, "lr": 0.03, "batch_size": 16, "patience": 2, "normalize": "unit"}
    start = weights_of(model)
    with pytest.warns(UserWarning, match="Kept epoch 0.*made the model worse"):
        history = jitkit.fit(
            model, bars_split(), val=val, callback=lambda _: states.append(weights_of(model)), **settings
        )
    assert (history.best_epoch, len(history.epochs), history.stopped_early) == (0, 2, True)
    assert (history.best.epoch, history.best.val_accuracy) == (0, history.initial.accuracy)
    assert not changed(model, start) and changed(model, states[-1]) and not model.training


def test_a_callback_ends_the_run_by_returning_true(tmp_path):
    model = jitkit.load(mlp_file(tmp_path / "m.onnx"))
    history = jitkit.fit(model, bars_split(), callback=lambda epoch: epoch.epoch == 2, checkpoint_dir=tmp_path)
    assert len(history.epochs) == 2 and read_checkpoint(tmp_path).position.finished


def test_a_softmax_over_the_classes_of_each_pixel_is_not_applied_twice():
    model, x, labels = (
        nn.Sequential(nn.Conv2d(1, 3, 1), nn.Softmax(1)),
        torch.randn(4, 1, 5, 6),
        torch.randint(3, (4, 5, 6)),
    )
    expected = functional.cross_entropy(model[0](x), labels).item()
    assert jitkit.fit(model, [(x, labels)], epochs=1, lr=0).epochs[0].loss == pytest.approx(expected)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_best_state(tmp_path):
    model, states = jitkit.load(mlp_file(tmp_path / "m.onnx")), []

    def loss(logits, labels):
        return functional.cross_entropy(logits, labels) * (math.nan if states else 1)

    with pytest.raises(jitkit.DivergedError, match=r"epoch 2.*--lr 0\.001") as raised:
        jitkit.fit(model, bars_split(), lr=0.01, loss=loss, callback=lambda epoch: states.append(weights_of(model)))
    assert raised.value.history.best_epoch == 1 and not changed(model, states[0])


def test_a_text_model_trains_from_a_loader_with_its_own_optimizer(tmp_path):
    text = """g (int64[N, T] ids, float[N, T, 1] mask) => (float[N, 3] y) {
        e = Gather(table, ids) m = Mul(e, mask) h = ReduceMean<axes = [1], keepdims = 0>(m) y = MatMul(h, w)
    }"""
    model = jitkit.load(onnx_file(tmp_path / "m.onnx", text, table=(9, 8), w=(8, 3)))
    ids = torch.randint(9, (60, 1)).repeat(1, 5)
    rows = [{"mask": torch.ones(5, 1), "ids": row, "labels": row[0] % 3} for row in ids]
    loader, optimizer = DataLoader(rows, 16, shuffle=True), torch.optim.Adagrad(model.parameters(), 0.5)
    history = jitkit.fit(model, loader, val=loader, loss=nn.CrossEntropyLoss(), optimizer=optimizer, schedule="cosine")
    assert history.initial.accuracy < 0.8 and history.best.val_accuracy == 1
    assert jitkit.evaluate(model, TensorDataset(ids, torch.ones(60, 5, 1), ids[:, 0] % 3)).accuracy == 1
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_a_model_that_ends_in_softmax_only_in_eval_mode_trains_on_its_logits():
    class Serving(nn.Linear):
        def forward(self, x):
            logits = super().forward(x.flatten(1) * x.flatten(1).sigmoid())
            return logits if self.training else logits.softmax(1)

    model, (images, labels) = Serving(64, 4), bars(32)
    expected = functional.cross_entropy(model(images / 255), labels).item()
    history = jitkit.fit(model, bars_split(32), val=bars_split(32), epochs=1, lr=0, normalize="unit")
    assert (history.epochs[0].loss, history.epochs[0].val_loss) == pytest.approx((expected, expected))


def test_a_model_that_carries_state_between_calls_trains():
    class Remembering(nn.Linear):
        last = 0.0

        def forward(self, x):
            self.last = super().forward(x).tanh() + 0.1 * self.last
            return self.last

    history = jitkit.fit(Remembering(3, 1), [(torch.ones(4, 3), torch.full((4, 1), 0.5))] * 5, lr=0.05)
    assert history.epochs[-1].loss < history.epochs[0].loss


@pytest.mark.parametrize("name", ["detached_body.pt", "no_grad_body.pt"])
def test_parameters_without_a_gradient_are_named(shared, name):
    model = jitkit.load(shared / "traps" / name)
    with pytest.warns(UserWarning, match="no gradient.*body.weight, body.bias"):
        history = jitkit.fit(model, (torch.rand(8, 4), torch.arange(8) % 2), epochs=1)
    assert history.no_gradient == ("body.weight", "body.bias")


def test_a_start_near_chance_names_transposed_images(tmp_path):
    model, (images, labels) = jitkit.load(mlp_file(tmp_path / "m.onnx")), bars(96)
    jitkit.fit(model, bars_split(), lr=0.03, batch_size=16, normalize="unit")
    with pytest.warns(UserWarning, match="near chance.*It gets 100% with the images transposed"):
        jitkit.fit(model, jitkit.from_arrays(images.transpose(2, 3), labels), epochs=1)


def test_a_last_batch_of_one_sample_does_not_break_batchnorm():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 4), nn.BatchNorm1d(4))
    jitkit.fit(model, bars_split(17), epochs=1, batch_size=8, **PLAIN)
    assert model[2].num_batches_tracked == 2
    mean = model[2].running_mean.clone()
    jitkit.fit(model, [(torch.rand(1, 64), torch.tensor([0]))], epochs=1)
    assert torch.equal(model[2].running_mean, mean)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns_and_keeps_float32_weights(tmp_path, precision):
    model = jitkit.load(mlp_file(tmp_path / "m.onnx"))
    history = jitkit.fit(model, bars_split(), lr=0.03, batch_size=16, precision=precision, clip_norm=5)
    assert history.best.val_accuracy == 1 and model.w1.dtype == torch.float32


@pytest.mark.parametrize("has_it", [False, True])
def test_a_precision_that_the_cpu_emulates_is_reported(tmp_path, monkeypatch, recwarn, has_it):
    features = {name: on for name, on in torch.cpu.get_capabilities().items() if "bf16" not in name}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {**features, "avx512_bf16": has_it})
    jitkit.fit(jitkit.load(mlp_file(tmp_path / "m.onnx")), bars_split(), epochs=1, lr=0.03, precision="bf16")
    assert any("no bf16 instructions" in str(warning.message) for warning in recwarn) != has_it


def test_running_out_of_memory_suggests_a_batch_size(tmp_path):
    def loss(logits, labels):
        return torch.empty(1 << 60, dtype=torch.uint8)

    with pytest.raises(jitkit.JitkitError, match=r"Out of memory\. Try --batch-size 32"):
        jitkit.fit(jitkit.load(mlp_file(tmp_path / "m.onnx")), bars_split(), batch_size=64, loss=loss)
    assert fits_on_device(1, 8) and not fits_on_device(4, 8)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"learning_rate": 1}, "Did you mean lr"),
        ({"epochs": 0}, "--epochs must be"),
        ({"lr": math.nan}, "--lr must be"),
        ({"augment": "blur"}, "--augment must be"),
        ({"patience": 1, "val_fraction": 0}, "needs validation data"),
        ({"class_weights": [1, 2]}, "2 class weights"),
        ({"resume": True}, "needs the --checkpoint-dir"),
        ({"mean": 128, "std": 64}, "Divide both by 255"),
    ],
)
def test_unsound_settings_are_refused(tmp_path, settings, cause):
    with pytest.raises(jitkit.JitkitError, match=cause):
        jitkit.fit(jitkit.load(mlp_file(tmp_path / "m.onnx")), bars_split(), **settings)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [{}, {"precision": "fp16"}, {"precision": "bf16"}, {"compile": True}, {"head_only": True}]
)
def test_a_gpu_trains_and_saves(tmp_path, settings):
    model, split = jitkit.load(DIGITS), bars_split(400, side=28)
    history = jitkit.fit(model, split, batch_size=32, device="cuda", normalize="unit", **settings)
    model.save(tmp_path / "m.pt")
    assert history.best.val_accuracy > 0.9 and jitkit.evaluate(tmp_path / "m.pt", split).accuracy > 0.9


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_one_hot_rows_from_a_loader_train_and_measure_as_their_labels_do(tmp_path, dtype):
    path, (images, labels) = mlp_file(tmp_path / "m.onnx", ending="Softmax"), bars(32)
    x, rows = images.flatten(1) / 255, functional.one_hot(labels).to(dtype)
    model = jitkit.load(path)
    right = (mlp_twin(model.state_dict(), x).argmax(1) == labels).float().mean().item()
    assert jitkit.evaluate(model, (x.numpy(), rows.numpy())).accuracy == right
    history = jitkit.fit(model, (x, rows), epochs=3, lr=0.01, optimizer="sgd", weight_decay=0.1)
    expected = by_hand(path, images, OPTIMIZERS["sgd"], lambda logits: functional.cross_entropy(logits, labels))
    assert_same_run(model, history, expected)


@pytest.mark.parametrize(
    ("outputs", "first", "later", "message"),
    [
        (4, [0, 1], [2, 7], "label 7.*new_head"),
        (1, [0, 1], [1, 5], "label 5"),
        (1, [0.0, 1.0], [1.0, 3.5], "between 0 and 1"),
        (2, [[0, 1], [1, 0]], [[1, 1], [0, 1]], "sum to 1"),
    ],
)
def test_targets_that_the_loss_would_misread_are_refused_in_any_batch(tmp_path, outputs, first, later, message):
    model = jitkit.load(mlp_file(tmp_path / "m.onnx", outputs))
    batches = [(torch.rand(2, 64), torch.tensor(targets)) for targets in (first, later)]
    with pytest.raises(jitkit.JitkitError, match=message):
        jitkit.evaluate(model, batches)
    with pytest.raises(jitkit.JitkitError, match=message):
        jitkit.fit(model, batches[:1], val=batches, epochs=1)


def test_a_batch_without_any_label_adds_nothing(tmp_path):
    path, (images, labels) = mlp_file(tmp_path / "m.onnx"), bars(32)
    x, model = images.flatten(1) / 255, jitkit.load(path)
    batches = [(x, labels), (x, torch.full((32,), -100))]
    settings = {"lr": 0.01, "optimizer": "sgd", "weight_decay": 0.1, "label_smoothing": 0.1}
    history = jitkit.fit(model, batches, val=batches, epochs=3, accumulate=2, **settings)
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    expected = by_hand(path, images, OPTIMIZERS["sgd"], lambda logits: loss(logits, labels))
    assert [epoch.loss for epoch in history.epochs] == pytest.approx(expected[1], rel=1e-4)


def test_as_many_tokens_as_classes_are_still_labels():
    model, tokens = nn.Embedding(5, 5), torch.randint(5, (3, 5))
    expected = functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).item()
    assert jitkit.evaluate(model, [(tokens, tokens)]).loss == pytest.approx(expected)


def test_a_scheduler_in_the_callback_changes_the_rate_of_ones_own_optimizer(tmp_path):
    model, (images, labels) = jitkit.load(mlp_file(tmp_path / "m.onnx")), bars(8)
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_pre_hook(lambda *_: seen.append(optimizer.param_groups[0]["lr"]))
    data, loss = (images.flatten(1) / 255, labels), nn.CrossEntropyLoss(reduction="none")
    settings = {"epochs": torch.tensor(3), "callback": lambda epoch: scheduler.step()}
    history = jitkit.fit(model, data, val=data, loss=loss, optimizer=optimizer, **settings)
    assert seen == [epoch.lr for epoch in history.epochs] == [0.1, 0.05, 0.025]


def test_validation_data_of_its_own_is_matched_to_the_training_classes_by_name(tmp_path):
    model, (images, labels) = jitkit.load(mlp_file(tmp_path / "m.onnx")), bars(32)
    names, kept = ["abcd"[label] for label in labels], labels > 0
    val = jitkit.from_arrays(images[kept], [name for name in names if name != "a"])
    expected = functional.cross_entropy(mlp_twin(model.state_dict(), images[kept] / 255), labels[kept]).item()
    history = jitkit.fit(model, jitkit.from_arrays(images, names), val=val, epochs=1, normalize="unit")
    assert history.initial.loss == pytest.approx(expected)


def test_the_rate_does_not_turn_negative_past_the_planned_steps():
    assert rate_factor(Recipe(epochs=1, schedule="one-cycle"), 12, 10) == 0


def test_the_only_input_of_a_dict_batch_may_have_any_name(tmp_path):
    model, x, labels = jitkit.load(mlp_file(tmp_path / "m.onnx")), torch.rand(8, 64), torch.arange(8) % 4
    expected = functional.cross_entropy(mlp_twin(model.state_dict(), x), labels).item()
    assert jitkit.evaluate(model, [{"image": x, "label": labels}]).loss == pytest.approx(expected)
