"""Whether tuned and converted files run where torch's own exports do.

    python -m tools.benchmarks.foreign_runtimes FOLDER cv2=ENV/bin/python openvino=... onnxruntime=... torch=...

Each runtime lives in an environment of its own, and may be named more than once. The files are written to FOLDER,
unless they are there; that needs torch.jit, torchvision and timm. Prints a Markdown table, and then each failure of a
file whose original runs.
"""

import argparse
import json
import subprocess
import warnings
from pathlib import Path

import numpy as np
import torch

import jitkit
from jitkit.inference.runtimes import open_runtime
from tests.support.architectures import ARCHITECTURES

MODELS = ("small_residual", "lstm", "transformer", "mobilenet_v3", "shufflenet_v2", "timm_convnextv2", "timm_vit")
KINDS = {
    "torch.onnx": "torch's ONNX export",
    "tuned.onnx": "That, tuned",
    "converted.onnx": "ONNX from TorchScript",
    "int8.onnx": "Calibrated int8",
    "float16.onnx": "float16",
    "embedded.onnx": "Embedded preprocessing",
    "torch.pt": "torch's trace",
    "tuned.pt": "That, tuned",
    "converted.pt": "TorchScript from ONNX",
}
TOLERANCES = {"int8.onnx": 0.15, "float16.onnx": 0.05}


def write(architecture, kind, folder):
    module, inputs, path = architecture.build(), architecture.inputs(1), folder / kind
    origin, suffix = kind.split(".")
    if kind == "torch.pt":
        torch.jit.trace(module, inputs, check_trace=False).save(path)
    elif kind == "torch.onnx":
        free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(module, inputs, path, dynamo=False, opset_version=17, **free)
    elif origin == "converted":
        jitkit.save(jitkit.load(folder / ("torch.pt" if suffix == "onnx" else "torch.onnx")), path, inputs)
    else:
        model, batch = jitkit.load(folder / f"torch.{suffix}"), (*architecture.inputs(8), torch.arange(8))
        if origin == "tuned":
            torch.nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
            torch.optim.SGD(model.parameters(), 1e-4).step()
            model.save(path)
        elif origin == "embedded":
            jitkit.save(model, path, embed_preprocessing=True, normalize="imagenet")
            inputs = (torch.randint(256, (1, 90, 70, 3), dtype=torch.uint8),)
        else:
            jitkit.save(model, path, dtype=origin, data=[batch])
    opened = open_runtime(path, "auto", "cpu", jitkit.Progress())
    np.savez(f"{path}.npz", x=inputs[0].numpy(), y=(opened.session or opened.model)(*inputs).detach().numpy())


def outcomes(runtime, python, paths):
    worker = Path(__file__).with_name("foreign_worker.py")
    printed = subprocess.run([python, "-I", worker, runtime, *paths], capture_output=True, text=True, check=True).stdout
    version, *results = (json.loads(line) for line in printed.splitlines() if line[:1] in '"0123456789N' and line)
    problems = [
        each if isinstance(each, str) else None if each <= TOLERANCES.get(path.name, 1e-3) else f"off by {each:.2g}"
        for path, each in zip(paths, results, strict=True)
    ]
    return f"{runtime} {version.split('-')[0].split('+')[0]}", dict(zip(paths, problems, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runtimes", nargs="+", metavar="PACKAGE=PYTHON")
    parser.add_argument("--models", nargs="+", default=MODELS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    paths = []
    for name in arguments.models:
        (folder := arguments.folder / name).mkdir(parents=True, exist_ok=True)
        for kind in sorted(KINDS, key=lambda kind: not kind.startswith("torch")):
            if kind != "embedded.onnx" or len(ARCHITECTURES[name].sample_shape) == 3:
                if not (folder / f"{kind}.npz").exists():
                    write(ARCHITECTURES[name], kind, folder)
                paths.append(folder / kind)
    columns = dict(
        outcomes(runtime, python, [path for path in paths if (path.suffix == ".pt") == (runtime == "torch")])
        for runtime, python in (each.split("=") for each in arguments.runtimes)
    )
    print(f"| File | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for kind, title in KINDS.items():
        cells = [[problem for path, problem in column.items() if path.name == kind] for column in columns.values()]
        print(f"| {title} | {' | '.join(f'{cell.count(None)} of {len(cell)}' if cell else '' for cell in cells)} |")
    for runtime, column in columns.items():
        for path, problem in column.items():
            if problem and not column[path.with_stem("torch")]:
                print(f"{runtime}, {path.parent.name}/{path.name}: {problem}")


if __name__ == "__main__":
    main()
