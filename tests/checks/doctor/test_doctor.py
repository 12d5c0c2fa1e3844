import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import jitkit
from jitkit.checks.doctor import machine
from jitkit.checks.doctor.behaviour import check_batching, check_eval_mode
from jitkit.checks.doctor.diagnosis import Diagnosis
from jitkit.checks.doctor.learning import check_fitting
from jitkit.core.intercept import call_name
from jitkit.probing.inputs import runnable_inputs
from tests.support.samples import onnx_file, run_json

INPUTS = (torch.linspace(0, 1, 8).reshape(2, 4),)


def failures(verdicts):
    return {verdict.name: verdict.message for verdict in verdicts if verdict.status == "failed"}


class Faulty(TorchFunctionMode):
    """Spoils the float32 results of one torch function."""

    def __init__(self, name, spoil=lambda result: result * 1.01):
        super().__init__()
        self.name, self.spoil = name, spoil

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) else result
        if call_name(function) != self.name or first.dtype != torch.float32:
            return result
        return (self.spoil(first), *result[1:]) if isinstance(result, tuple) else self.spoil(result)


def test_a_sound_machine_passes():
    report = run_json("doctor")
    assert (report["ok"], report["no_gradient"]) == (True, [])
    assert "CPUExecutionProvider" in report["providers"]
    assert torch.cuda.is_available() or "CUDAExecutionProvider" not in report["providers"]
    assert torch.__version__.startswith(report["versions"]["torch"])


@pytest.mark.parametrize(
    ("fault", "failing"),
    [
        (Faulty("linear"), {"cpu: exact fit", "cpu: learning", "cpu: dense"}),
        (Faulty("conv2d"), {"cpu: convolution"}),
        (Faulty("conv2d", lambda result: 2 * result - result.detach()), {"cpu: convolution"}),
        (Faulty("lstm"), {"cpu: LSTM"}),
    ],
    ids=["dense", "convolution", "backward alone", "lstm"],
)
def test_a_faulty_kernel_fails_and_shows_the_numbers(fault, failing):
    with fault:
        found = failures(machine.check_device("cpu"))
    assert found.keys() == failing
    assert all(word in message for message in found.values() for word in ("inputs:\n[[", "weight", "output"))


def test_both_onnxruntime_packages_are_pointed_out():
    _, verdicts = machine.check_runtimes({"onnxruntime": "1", "onnxruntime-gpu": "1"})
    assert "both installed" in verdicts[0].message


class Stepped(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.body, self.norm, self.head, self.step = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3), step
        self.memory = torch.zeros(8)

    def forward(self, x):
        return self.head(self.step(self, self.body(x)))


def remembering(model, x):
    result, model.memory = x + model.memory, x.detach().mean(0)
    return result


@pytest.mark.parametrize(
    ("step", "status", "words"),
    [
        (lambda model, x: model.norm(x), "passed", "no state changes"),
        (lambda model, x: F.dropout(x, training=True), "note", "draws noise"),
        (
            lambda m, x: F.batch_norm(x, m.norm.running_mean, m.norm.running_var, training=True),
            "failed",
            "running_mean",
        ),
        (remembering, "note", "keeps state between calls (memory)"),
    ],
)
def test_eval_mode(step, status, words):
    outcome = check_eval_mode(Stepped(step), INPUTS)
    assert outcome[0] == status and words in outcome[1]


@pytest.mark.parametrize(
    ("step", "status"),
    [
        (remembering, "passed"),
        (lambda model, x: x - x.mean(0), "failed"),
        (lambda model, x: x.softmax(0), "failed"),
        (lambda model, x: x[:1], "failed"),
    ],
)
def test_a_batch_against_its_samples(step, status):
    assert check_batching(Stepped(step), INPUTS)[0] == status


def test_time_in_the_first_axis_is_no_failure():
    assert check_batching(nn.GRU(4, 3), (torch.rand(5, 2, 4),))[0] == "note"


@pytest.mark.parametrize(
    ("step", "status"),
    [
        (lambda model, x: x.relu(), "passed"),
        (lambda model, x: (x - 1000).relu(), "failed"),
    ],
)
def test_fitting_a_batch(step, status):
    assert check_fitting(Stepped(step), INPUTS, seed=0)[0] == status


def test_a_model_that_climbs_its_loss_cannot_fit():
    model = nn.Sequential(nn.Linear(4, 1))
    model.register_forward_hook(lambda module, inputs, output: 2 * output.detach() - output)
    assert "does not fall" in check_fitting(model, INPUTS, seed=0)[1]


@pytest.fixture(scope="module")
def small_onnx(tmp_path_factory):
    text = "small (float[N, 2] x) => (float[N, 2] y) { a = MatMul(x, w)  squashed = Tanh(a)  y = MatMul(squashed, v) }"
    return onnx_file(tmp_path_factory.mktemp("doctor") / "small.onnx", text, w=(2, 16), v=(16, 2))


def test_a_sound_model_passes_every_check(small_onnx):
    report = run_json("doctor", small_onnx)
    assert {check["status"] for check in report["checks"][-8:]} == {"passed"}


def test_the_first_node_that_differs_from_onnxruntime_is_named(small_onnx):
    model = jitkit.load(small_onnx)
    with Faulty("tanh"):
        found = failures(Diagnosis(model, runnable_inputs(model)))
    assert "first node that differs is Tanh" in found["equals onnxruntime"]
    assert "'squashed'" in found["equals onnxruntime"]


def test_a_model_that_does_not_survive_saving_fails(small_onnx):
    model = jitkit.load(small_onnx)
    model.register_forward_hook(lambda module, inputs, output: output + 1)
    assert "save and load" in failures(Diagnosis(model, runnable_inputs(model)))


def test_weights_that_are_not_finite_fail(small_onnx):
    model = jitkit.load(small_onnx)
    model.get_parameter("v").data[0, 0] = torch.nan
    assert "NaN or infinite: v" in failures(Diagnosis(model, (torch.rand(2, 2),)))["outputs"]


def test_parameters_without_a_gradient_set_the_exit_status(tmp_path):
    jitkit.save(Stepped(lambda model, x: model.norm(x.round())), tmp_path / "cut.pt", INPUTS)
    report = run_json("doctor", tmp_path / "cut.pt", status=1)
    assert (report["ok"], report["no_gradient"]) == (False, ["body.weight", "body.bias"])


def test_inputs_that_do_not_run_are_refused_with_the_flag(small_onnx):
    report = run_json("doctor", small_onnx, "--input-shape", "2,5", status=1)
    assert "--input-shape" in report["error"]


@pytest.mark.parametrize("name", ["detached_body.pt", "no_grad_body.pt"])
def test_real_files_with_a_cut_off_body_fail(shared, name):
    report = run_json("doctor", shared / "traps" / name, status=1)
    assert report["no_gradient"] == ["body.weight", "body.bias"]


def test_real_classifiers_pass(shared):
    for name in ("digits_traced.pt", "digits_frozen.pt", "mnist_zoo12.onnx", "mnist_burn_bn.onnx"):
        model = jitkit.load(shared / "models" / name)
        assert not failures(Diagnosis(model, runnable_inputs(model))), name


def test_a_stateful_model_gets_a_note(shared):
    report = run_json("doctor", shared / "models" / "silero_vad.jit")
    assert report["no_gradient"] == []
    assert any(check["status"] == "note" and "keeps state" in check["message"] for check in report["checks"])
