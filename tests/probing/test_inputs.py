import pytest
import torch
from torch import nn

import jitkit
from jitkit.probing.inputs import make_inputs, working_inputs
from tests.support.samples import onnx_file


def test_a_signal_of_free_length_and_its_sample_rate_are_guessed(tmp_path):
    text = """frames (float[N, length] x, int64 sr) => (float[N, 2] y, int64 rate) {
        y = MatMul(x, w)
        rate = Identity(sr)
    }"""
    signal, rate = working_inputs(jitkit.load(onnx_file(tmp_path / "audio.onnx", text, w=(512, 2))))
    assert (signal.shape, rate.item()) == ((2, 512), 16000)


@pytest.mark.reference
@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([nn.Conv2d(2, 1, 3), nn.Flatten(), nn.Linear(16, 2)], (2, 2, 6, 6)),
        ([nn.Embedding(5, 3)], (2, 16)),
    ],
    ids=["small image", "tokens"],
)
def test_the_input_of_a_scripted_file_is_guessed(tmp_path, layers, shape):
    torch.jit.script(nn.Sequential(*layers)).save(tmp_path / "scripted.pt")
    assert working_inputs(jitkit.load(tmp_path / "scripted.pt"))[0].shape == shape


@pytest.mark.parametrize(
    ("shape", "message"),
    [("4294967296,4294967296", "too large"), ("1,2:qint8", "no dtype"), ("=99999999999:int32", "cannot hold")],
)
def test_an_input_that_cannot_be_made_is_refused(shape, message):
    with pytest.raises(jitkit.JitkitError, match=message):
        make_inputs(nn.Linear(2, 2), input_shapes=[shape])


def test_a_length_called_n_is_not_taken_for_the_batch():
    assert make_inputs(nn.Linear(3, 2), input_shapes=["1,n,3"])[0].shape == (1, 16, 3)
