"""Epochs of MiniLM on short questions, in jitkit and in transformers, as a ratio within one run.

    python -m tools.benchmarks.text ../shared/data/banking [--batch-size 32] [--cpu-time] [--other-python PATH]

Needs Linux and transformers, and downloads the model. transformers has fused Adam, batches that are tokenized
beforehand and padded to their longest row, and no dropout, as the ONNX file has none. Each contender is a process of
its own, which trains one epoch whenever its turn comes. On a busy machine, set OMP_NUM_THREADS=1 and give --cpu-time.
"""

import argparse
import csv
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from torch.nn import functional

RATE = 5e-5


def turns(clock):
    """Reports the time since the last turn began, and waits for the next."""
    started = clock()

    def turn_over(*_):
        nonlocal started
        peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        print("epoch", clock() - started, peak, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        started = clock()

    return turn_over


def with_transformers(options, turn_over):
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    with (options.data / "train.csv").open(newline="") as file:
        texts, names = zip(*list(csv.reader(file))[1:], strict=True)
    labels = torch.tensor([sorted(set(names)).index(each) for each in names])
    tokens = AutoTokenizer.from_pretrained(name)(list(texts), padding=True, return_tensors="pt")
    body = AutoModel.from_pretrained(name, add_pooling_layer=False).eval()
    head = torch.nn.Linear(body.config.hidden_size, len(set(names)))
    optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], RATE, fused=True)
    while True:
        for rows in torch.randperm(len(labels)).split(options.batch_size):
            longest = int(tokens["attention_mask"][rows].sum(1).max())
            batch = {key: value[rows, :longest] for key, value in tokens.items()}
            mask = batch["attention_mask"][..., None]
            pooled = (body(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
            optimizer.zero_grad()
            functional.cross_entropy(head(pooled), labels[rows]).backward()
            optimizer.step()
        turn_over()


def with_jitkit(options, turn_over):
    import jitkit
    from jitkit.cli.process import keep_freed_memory

    if options.contender == "jitkit train":
        keep_freed_memory()
    folder = snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "onnx/model.onnx"])
    model, data = jitkit.load(Path(folder, "onnx", "model.onnx")), jitkit.load_data(options.data).train
    settings = {"lr": RATE, "batch_size": options.batch_size, "val_fraction": 0, "epochs": options.rounds + 2}
    jitkit.fit(model, data, new_head=True, callback=turn_over, **settings)


CONTENDERS = {"transformers": with_transformers, "jitkit train": with_jitkit, "jitkit.fit": with_jitkit}


def race(options):
    running, times, peaks = {}, {name: [] for name in CONTENDERS if name == "transformers" or options.only in name}, {}
    for _ in range(options.rounds + 1):
        for name in times:
            if name in running:
                print(file=running[name].stdin, flush=True)
            else:
                python = options.other_python if name == "transformers" else sys.executable
                command = [python, "-m", __spec__.name, *sys.argv[1:], "--contender", name]
                running[name] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            _, seconds, peak = next(line for line in running[name].stdout if line.startswith("epoch ")).split()
            times[name].append(float(seconds))
            peaks[name] = int(peak)
            print(f"{name}: {float(seconds):.2f} s", file=sys.stderr)
    for process in running.values():
        process.communicate()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} thread(s), batches of {options.batch_size}\n")
    print(
        "| Contender | Epoch, s (range) | Speed | First epoch with start-up, s | Peak memory |\n|---|---|---|---|---|"
    )
    for name, (first, *later) in times.items():
        median, memory = statistics.median(later), peaks[name] / peaks["transformers"]
        speed = statistics.median(times["transformers"][1:]) / median
        spread = f"{median:.3g} ({min(later):.3g}-{max(later):.3g})"
        print(f"| {name} | {spread} | {speed:.2f} | {first:.1f} | {peaks[name] / 1e6:.0f} MB ({memory:.2f}) |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5, help="Epochs after the first.")
    parser.add_argument("--only", default="", help="A word of the contender to set against transformers.")
    parser.add_argument("--cpu-time", action="store_true", help="Count the time of the process, not of the clock.")
    parser.add_argument("--other-python", default=sys.executable, help="The one that has transformers.")
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender is None:
        return race(options)
    torch.manual_seed(0)
    return CONTENDERS[options.contender](options, turns(time.process_time if options.cpu_time else time.perf_counter))


if __name__ == "__main__":
    main()
