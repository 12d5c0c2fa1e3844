import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import jitkit


class Between(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.body, self.step, self.head = nn.Linear(4, 6), step, nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.step(self.body(x)))


class SlightlyWrong(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2.01 * gradient


X = torch.linspace(-1, 2, 20).reshape(5, 4).sin()
BODY = {"body.weight", "body.bias"}


@pytest.mark.parametrize("step", [torch.Tensor.detach, torch.no_grad()(torch.tanh), torch.sign, torch.round])
def test_parameters_that_are_cut_off_are_listed(step):
    result = jitkit.check_gradients(Between(step), X)
    assert (set(result.no_gradient), result.wrong, result.ok) == (BODY, (), False)


def test_an_unused_parameter_is_listed():
    model = Between(torch.tanh)
    model.spare = nn.Parameter(torch.ones(2))
    assert jitkit.check_gradients(model, X).no_gradient == ("spare",)


def test_a_branch_that_is_not_taken_is_no_failure():
    class Branching(Between):
        def forward(self, x, deep):
            return super().forward(x) if deep else self.body(x)

    result = jitkit.check_gradients(Branching(torch.tanh), (X, False))
    assert result.ok and result.other_branch == ("head.weight", "head.bias")


def test_gradients_that_are_not_finite_are_listed():
    result = jitkit.check_gradients(Between(lambda x: (x * 0).sqrt()), X)
    assert (set(result.not_finite), result.ok) == (BODY, False)


@pytest.mark.parametrize("step", [SlightlyWrong.apply, lambda x: x * x.detach()], ids=["half a percent", "half cut"])
def test_wrong_gradients_are_named(step):
    result = jitkit.check_gradients(Between(step), X)
    assert (set(result.wrong), result.ok) == (BODY, False)


def test_one_wrong_gradient_is_found_among_many():
    layers = [nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(30)]

    class WrongBias(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, SlightlyWrong.apply(self.bias) + self.bias.detach())

    layers[17][0] = WrongBias(4, 4)

    class Residual(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = x + layer(x)
            return x

    assert jitkit.check_gradients(Residual(*layers), X).wrong == ("17.0.bias",)


SOUND = {
    "dropout": nn.Dropout(0.5),
    "batch norm": nn.BatchNorm1d(6),
    "dead relu": lambda x: (x - 100).relu(),
    "half precision cast": lambda x: x.half().tanh().float(),
    "float32 constant": lambda x: x @ torch.eye(6, dtype=torch.float32),
    "straight-through rounding": lambda x: x + ((8 * x).round() / 8 - x).detach(),
    "stable softmax": lambda x: (x - x.max().detach()).softmax(1),
    "saturated": lambda x: (1e4 * x).sigmoid(),
    "large offset": lambda x: x + 1e5,
}


@pytest.mark.parametrize("step", SOUND.values(), ids=SOUND)
def test_sound_models_raise_no_false_alarm(step):
    result = jitkit.check_gradients(Between(step), X)
    assert result.ok and result.error <= 1e-4


@pytest.mark.parametrize("init", ["default", 0, 0.1])
def test_kinks_and_ties_raise_no_false_alarm(init):
    model = jitkit.new("input 1x12x12, conv 8, relu, maxpool, conv 8, relu, maxpool, flatten, dense 3", init=init)
    result = jitkit.check_gradients(model, (torch.rand(4, 1, 12, 12) > 0.9).float())
    assert result.ok and result.error <= 1e-4


def test_the_model_and_the_random_state_are_left_alone():
    model = Between(nn.Sequential(nn.BatchNorm1d(6), nn.Dropout())).eval()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    jitkit.check_gradients(model, X)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(random_state, torch.get_rng_state())
    assert not model.training and all(parameter.grad is None for parameter in model.parameters())


def test_nothing_is_compared_when_every_step_changes_the_shape():
    lengths = iter(range(1, 1000))
    result = jitkit.check_gradients(Between(lambda h: SlightlyWrong.apply(h).repeat(next(lengths), 1)), X)
    assert result.error is None
    assert "changes the shape" in result.skipped


def test_a_gradient_that_is_nan_only_in_float64_does_not_count_as_agreeing():
    result = jitkit.check_gradients(Between(lambda h: h + (0 * h).sqrt() if h.dtype == torch.float64 else h), X)
    assert result.error is None
    assert "not finite in float64" in result.skipped
