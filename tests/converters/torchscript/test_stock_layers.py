import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import jitkit
from tests.support.architectures import ARCHITECTURES

STOCK = (nn.Linear, nn.Conv2d, nn.BatchNorm2d, nn.LayerNorm, nn.Embedding)


@pytest.mark.parametrize("how", ["traced", "scripted"])
@pytest.mark.parametrize("name", ["small_residual", "transformer", "lstm"])
def test_stock_layers_have_torchs_class_and_repr(archives, name, how):
    model = jitkit.load(archives / f"{name}_{how}.pt")
    layers = {path: layer for path, layer in ARCHITECTURES[name].build().named_modules() if type(layer) in STOCK}
    # The fused kernel of a traced encoder layer calls none of its parts, so the file has no code for them.
    ran = {path: layer for path, layer in layers.items() if "forward" in model.get_submodule(path)._jitkit_methods}
    assert ran
    for path, layer in ran.items():
        assert isinstance(model.get_submodule(path), type(layer)) and repr(model.get_submodule(path)) == repr(layer)


@pytest.mark.parametrize("how", ["traced", "scripted"])
def test_new_and_pruned_layers_save_in_the_files_format(archives, tmp_path, how):
    model, (x,) = jitkit.load(archives / f"small_residual_{how}.pt"), ARCHITECTURES["small_residual"].inputs(2)
    path, head = [(path, each) for path, each in model.named_modules() if isinstance(each, nn.Linear)][-1]
    model.set_submodule(path, nn.Linear(head.in_features, 3))
    old = model.stem[0]
    model.stem[0] = nn.Conv2d(old.in_channels, old.out_channels, 3, old.stride, old.padding, bias=old.bias is not None)
    pruned = [each for each in model.modules() if isinstance(each, nn.Conv2d)][-1]
    expected = prune.l1_unstructured(pruned, "weight", 0.5) and model.eval()(x)
    prune.remove(pruned, "weight")
    model.save(tmp_path / "out.pt", x)
    assert_close(jitkit.load(tmp_path / "out.pt")(x), expected)
    model.stem[0].padding_mode = "reflect"
    with pytest.raises(jitkit.JitkitError, match="no longer fits"):
        model.save(tmp_path / "out.pt", x)


def test_peft_tunes_a_loaded_model_and_the_merged_one_saves(archives, tmp_path, tune):
    peft = pytest.importorskip("peft")
    model, (x,) = jitkit.load(archives / "small_residual_traced.pt"), ARCHITECTURES["small_residual"].inputs(4)
    before = model(x)
    layers = {path: each for path, each in model.named_modules() if isinstance(each, nn.Linear | nn.Conv2d)}
    targets = [path for path, each in layers.items() if getattr(each, "groups", 1) == 1]  # peft merges no others.
    tuned = tune(peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets)), (x,))
    expected = tuned(x)
    tuned.merge_and_unload().save(tmp_path / "out.pt", x)
    assert_close(jitkit.load(tmp_path / "out.pt")(x), expected)
    assert not torch.allclose(expected, before)


@pytest.mark.parametrize("name", ["torchscript/small_residual_frozen.pt", "onnx/cnn_float16.onnx"])
def test_a_pickle_has_the_tuned_weights_and_flags(fixtures, name):
    model, file = jitkit.load(fixtures / name).train(), io.BytesIO()
    next(model.parameters()).requires_grad_(False).add_(1e-5)
    torch.save(model, file)
    file.seek(0)
    for twin in (torch.load(file, weights_only=False), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_close(twin.state_dict(), model.state_dict(), atol=0, rtol=0)
        assert isinstance(twin, jitkit.Model) and twin.training and not next(twin.parameters()).requires_grad


def test_a_model_goes_to_a_spawned_process(archives, tune):
    inputs = ARCHITECTURES["small_residual"].inputs(2)
    model = tune(jitkit.load(archives / "small_residual_traced.pt"), inputs).requires_grad_(False)
    with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_close(pool.apply_async(model, inputs).get(120), model(*inputs))
