"""Free axes, several inputs and outputs, and control flow."""

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import jitkit
from jitkit_converters.export.program import Example, capture
from jitkit_converters.torchscript.format import TorchScript
from tests.support.conversions import Function, assert_same, opened


@pytest.mark.parametrize("suffix", [".onnx", ".pt", ".pt2", ".py"])
def test_nested_inputs_a_dict_of_outputs_and_a_kept_branch(tmp_path, suffix):
    def run(self, x, more, count):
        chosen = torch.cond(x.sum() > 0, lambda x: self.fc(x), lambda x: x.cos(), (x,))
        return {"scores": chosen + more["pair"][0] * count, "rest": more["pair"][1] + 1}

    def inputs(batch, sign):
        return sign * torch.rand(batch, 4), {"pair": (torch.randn(batch, 4), torch.randn(batch, 2))}, batch + 1

    module = Function(run, fc=nn.Linear(4, 4))
    jitkit.save(module, tmp_path / f"model{suffix}", inputs(2, 1))
    converted = opened(tmp_path / f"model{suffix}")
    for given in (inputs(7, 1), inputs(4, -1)):
        assert_same(converted(*given), module(*given))
    if suffix == ".onnx":
        assert [value.name for value in onnx.load(tmp_path / "model.onnx").graph.output] == ["scores", "rest"]
    else:
        assert list(converted(*given)) == ["scores", "rest"]


@pytest.mark.parametrize(("suffix", "layer"), [(".onnx", nn.RNN), (".pt", nn.LSTM), (".pt2", nn.GRU)])
def test_a_named_axis_is_free_and_a_state_has_its_batch_second(tmp_path, suffix, layer):
    def run(self, x, state):
        return self.rnn(x, (state, state) if layer is nn.LSTM else state)[0][:, -1]

    module = Function(run, rnn=layer(3, 4, 2, batch_first=True))
    example = torch.randn(1, 5, 3), torch.randn(2, 1, 4)
    jitkit.save(module, tmp_path / f"model{suffix}", example, input_shapes=["1,length,3"])
    unseen = torch.randn(7, 13, 3), torch.randn(2, 7, 4)
    assert_same(opened(tmp_path / f"model{suffix}")(*unseen), module(*unseen))


def test_code_that_loops_over_samples_takes_any_batch(tmp_path):
    layers = [nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 2)]
    module = Function(lambda self, x: torch.cat([self.net(row[None]) / row.sum() for row in x]))
    module.net = nn.Sequential(*layers)
    saved = jitkit.save(module, tmp_path / "model.pt", torch.rand(1, 1, 6, 6))
    assert [finding.code for finding in saved.findings] == ["training_code_lost"]
    x = torch.rand(7, 1, 6, 6)
    assert_same(opened(tmp_path / "model.pt")(x), module.eval()(x))


def per_sample(x):
    order = x.argsort(3)
    picked = x.gather(3, order).index_select(2, order[0, 0, 0]) + functional.embedding(order[0, 0, 0], x[0, 0])
    grid = functional.affine_grid(x[:, 0, :2, :3], [1, 2, 6, 6], align_corners=False)
    moved = functional.grid_sample(functional.instance_norm(picked), grid, align_corners=False)
    mixed = functional.scaled_dot_product_attention(moved, x, x)
    return mixed if x.mean() > 0.5 else -mixed


def test_operators_that_vmap_would_loop_over_take_any_batch(tmp_path):
    module, x = Function(lambda self, x: torch.cat([per_sample(row[None]) for row in x])), torch.rand(7, 2, 6, 6)
    assert_same(opened(jitkit.save(module, tmp_path / "model.pt2", x[:1]).path)(x), module(x))


def count_calls(self, x):
    self.calls += 1
    return x * self.calls


def accumulate(self, x):
    total = torch.zeros(4)
    for row in x:
        total = total * 0.5 + row
    return total


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: x * 2 if x.shape[0] > 40 else x, "another path at the size 41"),
        (lambda self, x: x * 2 if x.shape[0] == 1 else x, "differs from it"),
        (count_calls, "keeps state between calls"),
        (accumulate, "loops or branches over its first axis"),
    ],
)
def test_what_a_graph_would_flatten_is_refused_and_the_old_file_stays(tmp_path, function, message):
    (tmp_path / "model.pt").write_text("old")
    with pytest.raises(jitkit.JitkitError, match=message):
        jitkit.save(Function(function, calls=0), tmp_path / "model.pt", torch.rand(2, 4))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model.pt", "old")]


@pytest.mark.parametrize("value", [16000, 0.5, True])
def test_an_input_that_chooses_a_branch_is_refused(tmp_path, value):
    module = Function(lambda self, x, setting: x * 2 if setting == value else x)
    with pytest.raises(jitkit.JitkitError, match="only for the input value"):
        jitkit.save(module, tmp_path / "model.py", (torch.rand(2, 4), value))


def test_a_loop_over_a_named_axis_is_refused_with_its_name(tmp_path):
    module = Function(lambda self, x: sum(x.unbind(1)))
    with pytest.raises(jitkit.JitkitError, match="axis 'steps'"):
        jitkit.save(module, tmp_path / "model.pt", input_shapes=["1,steps,3"])


def test_inputs_that_do_not_run_are_explained(tmp_path):
    with pytest.raises(jitkit.JitkitError, match=r"does not run on inputs like \[1, 5\]"):
        jitkit.save(nn.Linear(4, 2), tmp_path / "model.pt", torch.ones(1, 5))
    with pytest.raises(jitkit.JitkitError, match="Give example inputs"):
        jitkit.save(nn.Linear(4, 2), tmp_path / "model.pt")


@pytest.mark.parametrize("suffix", [".pt", ".py"])
def test_an_unrolled_loop_refuses_another_length_and_is_never_wrong_at_it(tmp_path, suffix):
    module = Function(lambda self, x: sum(x[:, step] for step in range(x.shape[1])))
    jitkit.save(module, tmp_path / f"model{suffix}", torch.rand(1, 4, 3))
    converted, x = opened(tmp_path / f"model{suffix}"), torch.rand(7, 4, 9)
    assert_same(converted(x), module(x))
    with pytest.raises(Exception, match="size"):
        converted(torch.rand(7, 6, 3))


def test_a_file_that_names_no_image_size_and_takes_any_keeps_that_freedom(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    jitkit.save(module, tmp_path / "silent.pt", input_shapes=["1,3,height,width"])
    saved = jitkit.load(tmp_path / "silent.pt").save(tmp_path / "model.pt2")
    assert [finding.code for finding in saved.findings] == ["input_shape_guessed"]
    x = torch.rand(3, 3, 40, 17)
    assert_same(opened(tmp_path / "model.pt2")(x), module(x))


def test_a_dict_gives_the_arguments_by_name(tmp_path):
    module, inputs = nn.Bilinear(2, 3, 1), {"input2": torch.rand(4, 3), "input1": torch.rand(4, 2)}
    jitkit.save(module, tmp_path / "model.py", inputs)
    assert_same(opened(tmp_path / "model.py")(**inputs), module(**inputs))


def test_a_file_that_names_no_number_of_tokens_and_takes_any_keeps_that_freedom(tmp_path):
    module = Function(lambda self, tokens: self.table(tokens).mean(1), table=nn.Embedding(9, 4))
    source = jitkit.save(module, tmp_path / "model.pt", torch.randint(9, (1, 5)), input_shapes=["1,length"]).path
    tokens = torch.randint(9, (7, 23))
    assert_same(opened(jitkit.load(source).save(tmp_path / "model.onnx").path)(tokens), module(tokens))


def test_a_packed_sequence_is_refused_by_name(tmp_path):
    def run(self, x, lengths):
        return self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[1]

    with pytest.raises(jitkit.JitkitError, match="packed sequence"):
        jitkit.save(Function(run, rnn=nn.GRU(2, 3)), tmp_path / "model.pt", (torch.rand(2, 4, 2), torch.tensor([4, 2])))


def test_the_proof_does_not_repair_a_written_file_that_is_fixed_at_one_sample(tmp_path, monkeypatch):
    module = Function(lambda self, x: x.view(x.shape[0], -1).softmax(1))
    fixed = Function(lambda self, x: x.view(1, -1).softmax(1))
    wrong = capture(fixed, Example((torch.rand(1, 2, 3),), ("x",), ({},)))
    write = TorchScript.export
    monkeypatch.setattr(TorchScript, "export", lambda target, _, *rest: write(target, wrong, *rest))
    with pytest.raises(jitkit.JitkitError, match=r"inputs like \[2, 2, 3\]"):
        jitkit.save(module, tmp_path / "model.pt", torch.rand(1, 2, 3))
