import copy
from collections import UserDict

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import jitkit
from tests.support.samples import mlp_file, mlp_twin, onnx_file

pytestmark = pytest.mark.filterwarnings("ignore:The model ends at chance")

SGD = {"optimizer": "sgd", "lr": 0.1, "momentum": 0.0, "epochs": 1}


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, a, b):
        return self.layer(a) - 2 * self.layer(b)


class Gap(Pair):
    def forward(self, a, scale=3.0, b=None):
        return scale * super().forward(a, b)


class KeywordOnly(Pair):
    def forward(self, *, a, b):
        return super().forward(a, b)


class AnyKeywords(Pair):
    def forward(self, **batch):
        return super().forward(batch["a"], batch["b"])


class WholeDict(Pair):
    def forward(self, batch):
        return super().forward(batch["a"], batch["b"])


def assert_stepped(model, twin, loss):
    loss.backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("kind", [Pair, Gap, KeywordOnly, AnyKeywords, WholeDict])
def test_a_dict_batch_goes_to_a_module_as_keywords(kind):
    model, given, labels = kind(), {"b": torch.rand(6, 4), "a": torch.rand(6, 4)}, torch.arange(6) % 3
    twin = copy.deepcopy(model)
    jitkit.fit(model, [UserDict(given | {"labels": labels})], **SGD)
    assert_stepped(model, twin, functional.cross_entropy(twin(given) if kind is WholeDict else twin(**given), labels))


@pytest.mark.parametrize("form", [lambda a, b: (a, b), lambda a, b: {"b": b, "a": a}, lambda a, b: [(a, b)]])
@pytest.mark.parametrize(
    "loss", [lambda y: y.square().mean(), lambda y, _: y.square().mean(), lambda y, power=2: y.pow(power).mean()]
)
def test_batches_need_no_targets_under_the_users_loss(form, loss):
    model, a, b = Pair(), torch.rand(6, 4), torch.rand(6, 4)
    twin = copy.deepcopy(model)
    jitkit.fit(model, [form(a, b)], loss=loss, **SGD)
    assert_stepped(model, twin, twin(a, b).square().mean())
    result = jitkit.evaluate(model, [form(a[:5], b[:5]), form(a[5:], b[5:])], loss=loss)
    assert (result.samples, result.loss) == (6, pytest.approx(twin(a, b).square().mean().item()))


def test_a_rate_is_picked_for_bare_tensors(tmp_path):
    model, loader = jitkit.load(mlp_file(tmp_path / "m.onnx")), DataLoader(torch.rand(32, 64), 8)
    history = jitkit.fit(model, loader, val=loader, loss=lambda y: y.square().mean(), epochs=2)
    assert history.validation.loss < history.initial.loss


@pytest.mark.parametrize("loss", ["auto", nn.MSELoss(), functional.cross_entropy])
def test_other_losses_need_targets(loss):
    with pytest.raises(jitkit.JitkitError, match="loss of your own"):
        jitkit.fit(Pair(), [(torch.rand(6, 4), torch.rand(6, 4))], loss=loss)


def test_an_onnx_files_inputs_go_by_their_own_names(tmp_path):
    text = 'g (float[N, 4] "input.1", float[N, 4] y) => (float[N, 3] z) { d = Sub("input.1", y) z = MatMul(d, w) }'
    path, labels = onnx_file(tmp_path / "m.onnx", text, w=(4, 3)), torch.arange(6) % 3
    model, given = jitkit.load(path), {"y": torch.rand(6, 4), "input.1": torch.rand(6, 4)}
    expected = torch.tensor(onnxruntime.InferenceSession(path).run(None, {k: x.numpy() for k, x in given.items()})[0])
    torch.testing.assert_close(model(**given), expected)
    history = jitkit.fit(model, (batches := [given | {"labels": labels}]), val=batches, **SGD)
    assert history.initial.loss == pytest.approx(functional.cross_entropy(expected, labels).item())


@pytest.mark.parametrize("form", [lambda x, y: x, TensorDataset, lambda x, y: [{"x": row, "label": 1} for row in x]])
def test_predict_takes_a_loader_with_or_without_targets(tmp_path, form):
    path, x = mlp_file(tmp_path / "m.onnx"), torch.randn(7, 64)
    expected = mlp_twin(jitkit.load(path).state_dict(), x).softmax(1).max(1)
    predictions = jitkit.predict(path, DataLoader(form(x, torch.arange(7)), 3))
    assert [each.label for each in predictions] == expected.indices.tolist()
    assert [each.score for each in predictions] == pytest.approx(expected.values.tolist(), 1e-5)


@pytest.mark.parametrize("model", [Pair(), WholeDict(), AnyKeywords()])
def test_an_error_gives_shapes_and_no_values(model):
    batch = {"a": torch.full((6, 5), 0.4321), "b": torch.full((6, 5), 0.4321), "labels": torch.arange(6) % 3}
    with pytest.raises(jitkit.JitkitError, match=r"\[6, 5\]") as refusal:
        jitkit.fit(model, [batch])
    assert "4321" not in str(refusal.value)
