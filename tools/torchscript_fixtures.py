"""Write fixtures/torchscript: small archives, and in expected.pt what each must give.

    python -m tools.torchscript_fixtures

This needs a torch that has torch.jit. Expected values are those of the original Python module, and for quantized
ones those of torch's int8 kernels. Files of older torch come from tools/torchscript_old_fixtures.py.
"""

import copy
import io
import tempfile
import warnings
import zipfile
from pathlib import Path

import torch
from torch import nn
from torch.ao import quantization
from torch.utils._pytree import tree_map_only

from tools import torchscript_models as models
from tools.architectures import ARCHITECTURES
from tools.torchscript_sweep import behaviour, compiled

FOLDER = Path(__file__).parent.parent / "fixtures" / "torchscript"
calls, training = {}, {}


def store(name, archive, replacements=()):
    """Without the debug records, which hold this machine's paths, and deflated to keep the repository small."""
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(FOLDER / name, "w") as target:
        for entry in source.namelist():
            data = source.read(entry)
            for old, new in replacements if entry.endswith(".py") else ():
                data = data.replace(old, new)
            if not entry.endswith((".debug_pkl", "serialization_id")):
                target.writestr(zipfile.ZipInfo(f"m/{entry.partition('/')[2]}"), data, zipfile.ZIP_DEFLATED)


def add(name, original, script, *method_calls, extra_files=None, replacements=()):
    """Each call is a method's name and its arguments, or only the arguments of `forward`."""
    buffer = io.BytesIO()
    if name.endswith(".ptl"):
        with tempfile.TemporaryDirectory() as folder:
            script._save_for_lite_interpreter(f"{folder}/m.ptl")
            buffer.write(Path(folder, "m.ptl").read_bytes())
    else:
        torch.jit.save(script, buffer, extra_files)
    store(name, buffer, replacements)
    calls[name] = []
    for call in method_calls:
        method, *arguments = call if isinstance(call[0], str) else ("__call__", *call)
        with torch.no_grad():
            result = getattr(original, method)(*copy.deepcopy(arguments))
        result = tuple(result) if isinstance(result, tuple) else result
        calls[name].append((method, arguments, tree_map_only(torch.Tensor, torch.clone, result)))


def trace(model, *example):
    return compiled(model, "traced", example)


def add_architectures():
    for name in ("small_residual", "lstm", "transformer"):
        architecture = ARCHITECTURES[name]
        model, inputs = architecture.build(), architecture.inputs(3, seed=1)
        for form in ("traced", "scripted", "frozen"):
            add(f"{name}_{form}.pt", model, compiled(model, form, architecture.inputs(1)), inputs)
        training[name] = inputs, behaviour(model, inputs)
    architecture = ARCHITECTURES["small_residual"]
    model = architecture.build()
    script = trace(model.train(), *architecture.inputs(2))
    add("traced_in_training.pt", model.eval(), script, architecture.inputs(3))


def add_language():
    torch.jit.interface(models.Step)
    x = torch.randn(3, 4)
    model = models.Language().eval()
    add(
        "language.pt",
        model,
        torch.jit.script(copy.deepcopy(model)),
        (x,),
        *(("control_flow", x, *limit) for limit in ((), (1,), (4,))),
        ("containers", [3, 1, 2]),
        ("text", " ab cd "),
        *(("numbers", *pair) for pair in ((7, 2.5), (-7, -2.5))),
        ("objects", x),
        *(("by_type", value) for value in (4, [1, 2], None)),
        *(("chosen", x, index) for index in (0, -1)),
        ("forked", x),
        ("tensors", x),
        *(("remember", value) for value in (2, 3)),
        ("insist", 0),
    )
    for name, model in (("restored", models.Restored()), ("views", models.Views()), ("stateful", models.Stateful())):
        add(f"{name}.pt", model.eval(), torch.jit.script(model), (x,), (x * 2,))
    model = models.Labelled().eval()
    add("labelled.pt", model, torch.jit.script(model), (x,), ("embed", x), extra_files={"labels.json": '["a", "b"]'})
    model = models.Preprocessing().eval()
    add("preprocessing_frozen.pt", model, compiled(model, "frozen", None), (x,))


def add_traces():
    images, x, tokens = torch.randn(3, 1, 4, 4), torch.randn(3, 4), torch.tensor([[1, 5], [0, 2]])
    for name, model, inputs in (
        ("fixed_view", models.FixedView(), images),
        ("fixed_loop", models.FixedLoop(), images),
        ("tied", models.Tied(), tokens),
        ("casting", models.Casting(), x),
        ("requires_grad_off", nn.Linear(4, 3).requires_grad_(False), x),
    ):
        add(f"{name}.pt", model.eval(), trace(model, inputs[:1]), (inputs,))
    model = models.FixedView().eval()
    add("fixed_at_two.pt", model, trace(model, images[:2]), (images,))
    model = models.SizeArithmetic().eval()
    add("size_arithmetic.pt", lambda x: (model(x)[0], torch.tensor(len(x))), trace(model, x[:1]), (x,))
    model = models.Casting().eval()
    add("cuda.pt", model, trace(model, x), (x,), replacements=[(b'"cpu"', b'"cuda:0"')])
    model = models.Casting().eval().half()
    model.shift = model.shift.half()
    add("half.pt", model, trace(model, x.half()), (x.half(),))


def add_quantized():
    images, sequences = torch.rand(8, 1, 4, 4), torch.randn(3, 5, 6)
    model = quantization.fuse_modules(models.Quantizable().eval(), [["conv", "relu"]])
    model.qconfig = quantization.get_default_qconfig("fbgemm")
    quantization.prepare(model, inplace=True)(images)
    quantization.convert(model, inplace=True).eval()
    add("int8_static.pt", model, trace(model, images[:1]), (images,))
    add("int8_static.ptl", model, torch.jit.freeze(trace(model, images[:1])), (images,))
    for name in ("lstm", "gru"):
        model = quantization.quantize_dynamic(ARCHITECTURES[name].build()).eval()
        add(f"int8_{name}.pt", model, trace(model, sequences[:1]), (sequences,))
    dense = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)).eval()
    for name, dtype in (("int8_dynamic.pt", torch.qint8), ("float16_dynamic.pt", torch.float16)):
        model = quantization.quantize_dynamic(dense, dtype=dtype).eval()
        add(name, model, torch.jit.script(model), (sequences[0],))
    add("mobile.ptl", dense, torch.jit.freeze(torch.jit.script(dense)), (sequences[0],))
    model = nn.Sequential(nn.Embedding(6, 8)).eval()
    model = quantization.quantize_dynamic(model, {nn.Embedding: quantization.float_qparams_weight_only_qconfig}).eval()
    add("int8_embedding.pt", model, trace(model, torch.tensor([[1, 2]])), (torch.tensor([[0, 5], [3, 3]]),))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    FOLDER.mkdir(parents=True, exist_ok=True)
    for group in (add_architectures, add_language, add_traces, add_quantized):
        torch.manual_seed(0)
        group()
    torch.save({"calls": calls, "training": training}, FOLDER / "expected.pt")
