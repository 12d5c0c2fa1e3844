"""A model's first calls probe it, and a server makes several of those at once."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import jitkit
from tests.support.samples import mlp_file, mlp_twin, weights_of

THREADS = 6


@pytest.fixture
def at_once():
    def run(call):
        barrier = threading.Barrier(THREADS)
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda number: (barrier.wait(), call(number))[1], range(THREADS)))

    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield run
    sys.setswitchinterval(usual)


@pytest.mark.parametrize("training", [False, True])
def test_first_calls_at_once_get_their_own_answers_and_keep_the_mode(tmp_path, at_once, training):
    model = jitkit.load(mlp_file(tmp_path / "m.onnx", batch=1)).train(training)
    batches = [torch.rand(2 + number, 64) for number in range(THREADS)]
    answers = at_once(lambda number: model(batches[number]))
    torch.testing.assert_close(answers, [mlp_twin(weights_of(model), x) for x in batches])
    assert model.training == training


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


def test_no_call_of_a_stateful_model_is_lost_to_a_probe(tmp_path, at_once):
    model = jitkit.load(jitkit.save(Counter(), tmp_path / "m.pt", torch.zeros(2, 3)).path)

    @torch.no_grad()
    def calls(number):
        return [int(model(torch.zeros(1 + number + step, 3))[0, 0]) for step in range(4)]

    assert sorted(count for counts in at_once(calls) for count in counts) == list(range(1, 4 * THREADS + 1))
