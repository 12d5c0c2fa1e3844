"""Convert each architecture from each kind of file to each other format, and compare with the original module.

    python -m tools.benchmarks.conversion_sweep sources FOLDER [NAME...]   # needs torch.jit, torchvision and timm
    python -m tools.benchmarks.conversion_sweep convert FOLDER [NAME...]   # any torch, the newest above all
    python -m tools.benchmarks.conversion_sweep recheck FOLDER             # needs torch.jit: runs each .pt result in it
    python -m tools.benchmarks.conversion_sweep table FOLDER
    python -m tools.benchmarks.conversion_sweep mnist ../shared            # the accuracy of its classifiers in
each target

Sources are made at batch 1. Results run in their own runtime at batch 7, which no conversion sees.
A step skips what the folder already holds, so it can be stopped and run again.
"""

import argparse
import gzip
import json
import re
import runpy
import tempfile
import warnings
from pathlib import Path

import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

import jitkit
from tests.support.architectures import ARCHITECTURES

UNSEEN_BATCH = 7
TOLERANCE = 1e-3


def export_onnx(model, inputs, path, dynamo):
    torch.onnx.export(model, inputs, path, dynamo=dynamo, external_data=False, verbose=False)


SOURCES = {
    "traced.pt": lambda model, inputs, path: torch.jit.trace(model, inputs, check_trace=False).save(path),
    "scripted.pt": lambda model, inputs, path: torch.jit.script(model).save(path),
    "frozen.pt": lambda model, inputs, path: torch.jit.freeze(torch.jit.trace(model, inputs, check_trace=False)).save(
        path
    ),
    "legacy.onnx": lambda model, inputs, path: export_onnx(model, inputs, path, dynamo=False),
    "dynamo.onnx": lambda model, inputs, path: export_onnx(model, inputs, path, dynamo=True),
}
TARGETS = (".onnx", ".pt", ".pt2", ".py")


def make_sources(folder, name):
    architecture = ARCHITECTURES[name]
    model, inputs = architecture.build(), architecture.inputs(UNSEEN_BATCH, seed=7)
    (folder / name).mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        torch.save((inputs, model(*inputs)), folder / name / "expected")
    for source, make in SOURCES.items():
        if not (folder / name / source).exists():
            try:
                make(model, architecture.inputs(1), str(folder / name / source))
            except Exception as error:
                print(f"{name}: torch cannot make {source}: {str(error).strip()[:100]}")


def opened(path):
    """The file in its own runtime."""
    if path.suffix == ".onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

        def forward(*inputs):
            feed = {given.name: tensor.numpy() for given, tensor in zip(session.get_inputs(), inputs, strict=True)}
            return tuple(map(torch.from_numpy, session.run(None, feed)))

        return forward
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    if path.suffix == ".py":
        return runpy.run_path(str(path))["load"]()
    return torch.jit.load(path) if has_jit() else jitkit.load(path)


def run(path, inputs):
    return tree_leaves(opened(path)(*inputs))[0]


def has_jit():
    return hasattr(getattr(torch, "jit", None), "load")


@torch.no_grad()
def check(path):
    inputs, expected = torch.load(path.parent.parent / "expected")
    try:
        actual = run(path, inputs)
    except Exception as error:
        return {"wrong": str(error).strip()[-300:]}
    if actual.shape != expected.shape:
        return {"wrong": f"shape {list(actual.shape)}"}
    error = float((actual - expected).abs().max() / expected.abs().max())
    return {"error": error, "in_torch_jit": has_jit()} if error <= TOLERANCE else {"wrong": f"off by {error:.2g}"}


def report(path, result):
    Path(f"{path}.json").write_text(json.dumps(result))
    print(path.parent.parent.name, path.name, result, flush=True)


def targets_of(source):
    return [target for target in TARGETS if target != (".onnx" if str(source).endswith(".onnx") else ".pt")]


def convert(folder, name, one_target):
    (folder / name / "out").mkdir(exist_ok=True)
    for turn, source in enumerate(SOURCES, list(ARCHITECTURES).index(name)):
        for suffix in [targets_of(source)[turn % 3]] if one_target else targets_of(source):
            target = (folder / name / "out" / source).with_suffix(suffix)
            if Path(f"{target}.json").exists() or not (folder / name / source).exists():
                continue
            try:
                jitkit.save(jitkit.load(folder / name / source), target, input_shapes=shapes_of(name))
                report(target, check(target))
            except jitkit.JitkitError as refusal:
                report(target, {"refused": str(refusal)})
            # A whole sweep's results would fill a disk; `recheck` needs only the TorchScript ones.
            target.with_suffix(".safetensors").unlink(missing_ok=True)
            if suffix in (".onnx", ".pt2"):
                target.unlink(missing_ok=True)


def shapes_of(name):
    architecture = ARCHITECTURES[name]
    return [",".join(map(str, (1, *architecture.sample_shape))) + (":int64" if architecture.tokens else "")]


def recheck(folder):
    for path in sorted(folder.glob("*/out/*.pt")):
        report(path, check(path))


def table(folder):
    print("| Architecture | " + " | ".join(source.partition(".")[0] for source in SOURCES) + " |")
    print("|---" * (len(SOURCES) + 1) + "|")
    notes = []
    for name in (name for name in ARCHITECTURES if any((folder / name).glob("out/*.json"))):
        cells = []
        for source in map(Path, SOURCES):
            paths = [folder / name / "out" / f"{source.stem}{each}.json" for each in targets_of(source)]
            results = {Path(path.stem).suffix: json.loads(path.read_text()) for path in paths if path.exists()}
            failed = {target: result for target, result in results.items() if "error" not in result}
            errors = [result["error"] for result in results.values() if "error" in result]
            words = [f"{max(errors):.0e}"] if errors else []
            words += [f"{target} {next(iter(result))}" for target, result in failed.items()]
            partly = f" ({', '.join(results) or 'not run'})" if len(results) < len(paths) else ""
            cells.append(", ".join(words) + partly if (folder / name / source).exists() else "no source")
            notes += [f"- {name}, {source.stem} to {target}: {result}" for target, result in failed.items()]
        print(f"| {name} | {' | '.join(cells)} |")
    print("", *notes, sep="\n")


def mnist(shared):
    """Each float classifier in the folder's README, on all test images. Its own accuracy is as jitkit loads it."""
    with gzip.open(shared / "data/mnist/t10k-images-idx3-ubyte.gz") as images:
        pixels = torch.frombuffer(bytearray(images.read()[16:]), dtype=torch.uint8) / 255
    with gzip.open(shared / "data/mnist/t10k-labels-idx1-ubyte.gz") as stored:
        labels = torch.tensor(list(stored.read()[8:]))
    rows = re.findall(r"^\| (`.*?`) \| (unit|mnist) \| ([\w.]+) \|", (shared / "models/README.md").read_text(), re.M)
    for names, normalize, published in rows:
        for name in (name for name in re.findall(r"`(.*?)`", names) if "quant" not in name):
            model = jitkit.load(shared / "models" / name)
            shape = (model.signature.inputs[0].shape or (1, 1, 28, 28))[1:]
            x = (pixels if normalize == "unit" else (pixels - 0.1307) / 0.3081).reshape(-1, *shape)
            with tempfile.TemporaryDirectory() as folder, torch.no_grad():
                paths = [model.save(Path(folder, "model" + suffix), x[:1]).path for suffix in targets_of(name)]
                scores = {"own": tree_leaves(model(x))[0]} | {path.suffix: run(path, (x,)) for path in paths}
            measured = {suffix: f"{(each.argmax(1) == labels).double().mean():.2%}" for suffix, each in scores.items()}
            print(name, published, measured, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("sources", "convert", "recheck", "table", "mnist"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--one-target", action="store_true", help="convert each source to one target, in turn")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if step := {"recheck": recheck, "table": table, "mnist": mnist}.get(arguments.step):
        return step(arguments.folder)
    for name in arguments.names:
        if arguments.step == "sources" and ARCHITECTURES[name].available:
            make_sources(arguments.folder, name)
        elif arguments.step == "convert" and (arguments.folder / name).is_dir():
            convert(arguments.folder, name, arguments.one_target)


if __name__ == "__main__":
    main()
