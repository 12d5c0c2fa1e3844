"""Export each architecture at batch 1 with both of torch's ONNX exporters, and check what jitkit makes of the file.

    python -m tools.benchmarks.onnx_sweep [--exporter dynamo|legacy] [NAME ...]

A file passes if it equals its original at batch 5, every weight gets a gradient, a step lowers the loss, and the
saved file passes the check in onnxruntime. Only ones and zeros that the exporter made up may be held fixed.
The legacy exporter needs a torch that has torch.jit.
"""

import argparse
import contextlib
import io
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import jitkit
from tests.support.architectures import ARCHITECTURES

TOLERANCE = 1e-4


def export(module, inputs, path, exporter, **options):
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(module, inputs, path, dynamo=exporter == "dynamo", **options)
    return path


def relative_error(actual, expected):
    assert actual.shape == expected.shape, f"shape {list(actual.shape)} for {list(expected.shape)}"
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def is_made_up(tensor, original):
    """Whether it is all ones or all zeros and no weight of the original, as those around an exported GroupNorm are."""
    values = tensor.flatten()
    is_neutral = (values == 1).all() or not values.any()
    return is_neutral and not any(torch.equal(values, weight.flatten()) for weight in original.parameters())


def check_training(model, weights, inputs):
    """In eval mode, so that dropout adds no noise to the loss."""
    target = model(*inputs).detach() * 0.5
    losses = []
    for _ in range(2):
        model.zero_grad()
        loss = (model(*inputs) - target).square().mean()
        loss.backward()
        losses.append(loss.item())
        idle = [name for name, parameter in weights.items() if parameter.grad is None]
        assert not idle, f"no gradient for {idle}"
        slope = sum(parameter.grad.square().sum() for parameter in weights.values())
        torch.optim.SGD(weights.values(), 0.001 * loss.item() / slope.item()).step()
    assert losses[1] < losses[0], f"the loss went from {losses[0]} to {losses[1]}"


def check(path, original, inputs):
    model = jitkit.load(path)
    with torch.no_grad():
        error = relative_error(model(*inputs), original(*inputs))
    assert error < TOLERANCE, f"off by {error:.1e}"
    weights = {name: x for name, x in model.named_parameters() if x.requires_grad or not is_made_up(x, original)}
    check_training(model, weights, inputs)
    model.save(path.with_name("tuned.onnx"), [x[:1] for x in inputs])
    counts = [sum(parameter.numel() for parameter in group) for group in (weights.values(), original.parameters())]
    codes = " ".join(finding.code for finding in model.findings)
    return f"{error:.0e}, {counts[0]:,} of {counts[1]:,} parameters, {codes}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--exporter", choices=["dynamo", "legacy"])
    options = parser.parse_args()
    outcomes = []
    for name in options.names or [name for name, item in ARCHITECTURES.items() if item.available]:
        architecture = ARCHITECTURES[name]
        original = architecture.build()
        for exporter in [options.exporter] if options.exporter else ["dynamo", "legacy"]:
            with tempfile.TemporaryDirectory() as folder:
                outcome = "not exported"
                try:
                    path = export(original, architecture.inputs(1), Path(folder) / "model.onnx", exporter)
                    outcome = "failed"
                    detail = check(path, original, architecture.inputs(5, seed=1))
                    outcome = "passed"
                except Exception as error:
                    detail = f"{type(error).__name__}: {str(error)[:300]}"
            outcomes.append(outcome)
            print(f"{name:24} {exporter:7} {outcome}: {detail}", flush=True)
    print(", ".join(f"{outcomes.count(kind)} {kind}" for kind in ("passed", "failed", "not exported")))
    return int("failed" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
