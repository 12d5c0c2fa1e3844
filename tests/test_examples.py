import runpy
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_an_own_loop_tunes_the_model(run):
    result = run("own_loop")
    assert result["before"] < 0.4 < 0.6 < result["after"]


def test_named_parameters_get_the_gradient_of_the_textbook(run):
    result = run("named_parameters")
    inputs, targets = result["inputs"], result["targets"]
    errors = (inputs @ torch.tensor([[0.5], [-1.0]]) + 0.25).sigmoid() - targets
    torch.testing.assert_close(result["parameters"]["dense1.weight"].grad, errors.T @ inputs / 2)
    torch.testing.assert_close(result["parameters"]["dense1.bias"].grad, errors.mean(0))


def test_the_gan_finds_the_real_points(run):
    assert run("gan")["centre"].tolist() == pytest.approx([2, -1], abs=0.5)


def test_an_input_is_optimised_and_the_frozen_model_gets_no_gradient(run):
    result = run("optimise_input")
    assert result["chance"] > 0.9
    assert all(parameter.grad is None for parameter in result["model"].parameters())


def test_the_policy_learns_which_action_pays(run):
    history = run("policy_gradient")["history"]
    assert history[0] < 0.6 < 0.9 < history[-1]


def test_the_saved_text_encoder_matches_topics(run):
    result = run("text_encoder")
    assert result["before"] < 0.8 < 0.95 < result["after"]


def test_grad_cam_points_at_the_stroke(run):
    columns = run("grad_cam")["heat"].sum(0)
    assert 0.3 < (columns.argmax() + 0.5) / len(columns) < 0.7
