"""Epochs of jitkit beside a plain PyTorch loop and two ONNX converters, as ratios within one run.

    python -m tools.benchmarks.training ../shared/models [--plot docs/speed.svg] [--only WORD]

Needs Linux, a torch that has torch.jit, and torchvision. onnx2torch and onnx2pytorch take part if installed,
and bf16 if the CPU has it.
Each contender is a process of its own, which trains one epoch whenever its turn comes.
"""

import argparse
import importlib.util
import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

# The image shape, the batch size, and the steps of an epoch.
WORK = {
    "reference_untrained": ((1, 28, 28), 256, 10),
    "digits_scripted": ((1, 28, 28), 256, 16),
    "resnet18": ((3, 64, 64), 64, 4),
    "mobilenet_v3_small": ((3, 64, 64), 64, 10),
    "resnet18, head only": ((3, 64, 64), 64, 12),
}
CONVERTERS = [name for name in ("onnx2torch", "onnx2pytorch") if importlib.util.find_spec(name)]
CONTENDERS = ("plain loop", "jitkit train", "jitkit.fit", "jitkit train, ONNX", "jitkit train, bf16", *CONVERTERS)
ROUNDS = 5


def samples(work):
    shape, batch, steps = WORK[work]
    torch.manual_seed(0)
    return torch.randint(256, (batch * steps, *shape), dtype=torch.uint8), torch.randint(10, (batch * steps,))


def take_turns():
    """Reports the time since the last turn began, and waits for the next."""
    started = time.perf_counter()

    def turn_over(*_):
        nonlocal started
        # Not getrusage, whose peak starts at that of the parent process.
        peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        print("epoch", time.perf_counter() - started, peak, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        started = time.perf_counter()

    return turn_over


def plain_loop(model, work, turn_over):
    images, labels = samples(work)
    images, head_only = images / 255, "head only" in work
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.startswith("fc.") or not head_only)
    model.train(not head_only)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-4)
    while True:
        for x, y in zip(images.split(WORK[work][1]), labels.split(WORK[work][1]), strict=True):
            optimizer.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        turn_over()


def contend(contender, work, stem):
    warnings.simplefilter("ignore")
    turn_over = take_turns()
    if contender.startswith("jitkit"):
        import jitkit
        from jitkit.cli.process import keep_freed_memory

        if "train" in contender:
            keep_freed_memory()
        model = jitkit.load(stem + (".onnx" if "ONNX" in contender else ".pt"))
        settings = {"lr": 1e-4, "batch_size": WORK[work][1], "normalize": "unit", "val_fraction": 0, "epochs": 10}
        settings["precision"] = "bf16" if "bf16" in contender else "fp32"
        jitkit.fit(model, jitkit.from_arrays(*samples(work)), head_only="head" in work, callback=turn_over, **settings)
    elif contender == "onnx2torch":
        import onnx2torch

        plain_loop(onnx2torch.convert(stem + ".onnx"), work, turn_over)
    elif contender == "onnx2pytorch":
        import onnx
        import onnx2pytorch

        plain_loop(onnx2pytorch.ConvertModel(onnx.load(stem + ".onnx"), experimental=True), work, turn_over)
    else:
        plain_loop(torch.jit.load(stem + ".pt"), work, turn_over)


def write_models(work, shared, folder):
    """The model as TorchScript and as ONNX with its BatchNorm intact, and the operations of an epoch."""
    name, (shape, batch, steps) = work.split(",")[0], WORK[work]
    if (shared / f"{name}.pt").exists():
        model = torch.jit.load(shared / f"{name}.pt").eval()
    else:
        import torchvision

        model = torch.jit.script(getattr(torchvision.models, name)(num_classes=10).eval())
    stem, x = str(folder / name), torch.rand(2, *shape)
    torch.jit.save(model, stem + ".pt")
    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(model, (x,), stem + ".onnx", dynamo=False, do_constant_folding=False, opset_version=13, **free)
    formulas = {torch.ops.aten.convolution_backward: convolution_backward_operations}
    with torch.jit.optimized_execution(False), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        model(x).sum().backward()
    return stem, counter.get_total_flops() / 2 * batch * steps


def convolution_backward_operations(output, x, weight, *others, **named):
    """Each gradient costs as much as the forward pass. torch's own formula overlooks groups."""
    wanted = others[-1]
    return 2 * math.prod(output) * math.prod(weight[1:]) * sum(wanted[:2])


def matmul_rate():
    from jitkit.speed.products import product

    matrix, times = torch.rand(2048, 2048), []
    for _ in range(5):
        started = time.perf_counter()
        product(matrix, matrix)
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


def contenders(work):
    from jitkit.core.devices import emulates

    emulated = emulates(torch.device("cpu"), "bf16")
    return CONTENDERS[:3] if "head only" in work else [c for c in CONTENDERS if not (emulated and "bf16" in c)]


def race(work, stem):
    """For each contender that runs: its epochs' times, start-up included in the first, and its peak memory."""
    running, times, peaks = {}, {}, {}
    for turn in range(ROUNDS + 1):
        for contender in contenders(work):
            if turn == 0:
                command = [sys.executable, "-m", __spec__.name, "--contend", contender, work, stem]
                running[contender] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            elif contender in times:
                print(file=running[contender].stdin, flush=True)
            line = next((line for line in running[contender].stdout if line.startswith("epoch ")), None)
            if line:
                times.setdefault(contender, []).append(float(line.split()[1]))
                peaks[contender] = int(line.split()[2])
    for process in running.values():
        process.communicate()
    return times, peaks


def plot(ratios, path):
    colours = dict(
        zip(CONTENDERS, ("#9ca3af", "#1d4ed8", "#60a5fa", "#0f766e", "#7c3aed", "#d97706", "#b45309"), strict=False)
    )
    scale, y, parts = 360 / max(max(row.values()) for row in ratios.values()), 8, []
    for work, row in ratios.items():
        parts.append(f'<text x="8" y="{y + 14}" font-weight="bold">{work}</text>')
        y += 20
        for contender, ratio in row.items():
            parts.append(f'<text x="150" y="{y + 11}" text-anchor="end">{contender}</text>')
            parts.append(f'<rect x="156" y="{y}" width="{ratio * scale:.0f}" height="13" fill="{colours[contender]}"/>')
            parts.append(f'<text x="{162 + ratio * scale:.0f}" y="{y + 11}">{ratio:.2f}</text>')
            y += 16
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="570" height="{y + 8}" font-family="sans-serif" font-size="12">'
    )
    path.write_text("\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rate, ratios = matmul_rate(), {}
    print(
        f"torch {torch.__version__}, {torch.get_num_threads()} threads, float32 products at {rate / 1e9:.0f} GFLOP/s\n"
    )
    print(
        "| Work | Contender | Epoch, s (range) | Speed | First epoch with start-up, s | Peak memory | Share of rate |"
    )
    print("|---|---|---|---|---|---|---|")
    for work in (work for work in WORK if options.only in work):
        with tempfile.TemporaryDirectory() as folder:
            stem, operations = write_models(work, options.models, Path(folder))
            times, peaks = race(work, stem)
        plain = statistics.median(times["plain loop"][1:])
        for contender in contenders(work):
            if len(times.get(contender, ())) <= ROUNDS:
                print(f"| {work} | {contender} | does not run | | | | |")
                continue
            first, *later = times[contender]
            median, share = statistics.median(later), ""
            if "head only" not in work:
                ratios.setdefault(work, {})[contender] = plain / median
                share = f"{operations / median / rate:.0%}"
            memory = f"{peaks[contender] / 1e6:.0f} MB ({peaks[contender] / peaks['plain loop']:.2f})"
            spread = f"{median:.3g} ({min(later):.3g}-{max(later):.3g})"
            print(
                f"| {work} | {contender} | {spread} | {plain / median:.2f} | {first:.1f} | {memory} | {share} |",
                flush=True,
            )
    for contender in CONTENDERS[1:3] if ratios else ():
        print(
            f"\nGeometric mean of {contender}: {statistics.geometric_mean(r[contender] for r in ratios.values()):.2f}"
        )
    if options.plot:
        plot(ratios, options.plot)


if __name__ == "__main__":
    contend(*sys.argv[2:]) if sys.argv[1:2] == ["--contend"] else main()
