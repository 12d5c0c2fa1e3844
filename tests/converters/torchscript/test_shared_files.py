import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import jitkit
from jitkit_converters.torchscript.reader import read_tensors

DIGITS = [(2, 1, 28, 28)]
MODELS = {
    **dict.fromkeys(["reference_untrained.pt", "digits_scripted.pt", "digits_traced.pt", "digits_frozen.pt"], DIGITS),
    **dict.fromkeys(["mnist_scripted_tuple.ts", "mnist_vit_quant.ptl", "mnist_vit_xnnpack.pth"], DIGITS),
    "silero_vad.jit": [(1, 512), 16000],
    "silero_micro_2021.jit": [(1, 4000)],
    "torchsharp_mlp.dat": [(2, 1000)],
    "rtorch_linear.pt": [(2, 10)],
}


@pytest.mark.filterwarnings("ignore:A window was not provided")
@pytest.mark.parametrize("name", MODELS)
def test_real_model_trains_and_is_saved(name, shared, tmp_path):
    model = jitkit.load(shared / "models" / name)
    inputs = tuple(torch.rand(each) if isinstance(each, tuple) else each for each in MODELS[name])
    before = {key: value.clone() for key, value in model.named_parameters()}
    tree_leaves(model.train()(*inputs))[0].square().sum().backward()
    torch.optim.Adam(model.parameters(), 1e-3).step()
    model.eval().save(tmp_path / name, inputs)
    again = jitkit.load(tmp_path / name)
    assert_close(again(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)
    assert any(not torch.equal(before[key], value) for key, value in again.named_parameters())


@pytest.mark.parametrize("name", ["tchrs_foo.pt", "tchrs_foo_legacy.pt"])
def test_model_without_parameters_runs(name, shared):
    # Both compute 2 * x + y + 42.
    assert jitkit.load(shared / "models" / name)(torch.tensor([3.0]), torch.tensor([1.0])).item() == 49


def test_tensor_archive_is_weights_without_a_model(shared):
    path = shared / "models" / "gotch_tensors_only.pt"
    with pytest.raises(jitkit.JitkitError, match="holds weights but no model"):
        jitkit.load(path)
    assert list(read_tensors(path)) == ["ts1", "ts2"]


@pytest.mark.parametrize("name", ["batch_in_view.pt", "batch_in_loop.pt", "traced_in_train.pt", "scripted_in_train.pt"])
def test_trap_gives_each_sample_its_own_answer(name, shared):
    model, x = jitkit.load(shared / "traps" / name), torch.randn(4, 1, 4, 4)
    assert_close(model(x), torch.cat([model(sample[None]) for sample in x]))
