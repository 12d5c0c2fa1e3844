"""An architecture traced, scripted and frozen, loaded by jitkit, and compared with the original module."""

import warnings

import torch

import jitkit
from tests.support.architectures import ARCHITECTURES

FORMS = ("traced", "scripted", "frozen")
BATCH = 3
TOLERANCE = 1e-4


def compiled(model, form, example):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if form == "traced":
            return torch.jit.trace(model, example, check_trace=False, strict=False)
        scripted = torch.jit.script(model)
        return torch.jit.freeze(scripted) if form == "frozen" else scripted


def behaviour(model, inputs, training=True):
    """The outputs in both modes, and the gradients. It moves the model's running statistics."""
    with torch.no_grad():
        seen = {"eval": model.eval()(*inputs)}
    if training:
        torch.manual_seed(0)
        output = model.train()(*inputs)
        parameters = dict(sorted(model.named_parameters()))
        weights = torch.linspace(-1, 1, output.numel()).view_as(output)
        gradients = torch.autograd.grad(output, list(parameters.values()), weights, materialize_grads=True)
        seen |= {"train": output.detach(), "gradients": torch.cat([each.flatten() for each in gradients])}
        model.eval()
    return seen


def gap(actual, expected):
    if actual.shape != expected.shape:
        return float("inf")
    return float((actual - expected).abs().max() / expected.abs().max())


def tune(model, inputs, steps=2):
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for _ in range(steps):
        optimizer.zero_grad()
        model.train()(*inputs).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        return model.eval()(*inputs)


def check(folder, form):
    """jitkit's part, which runs on any torch: compare, train and save."""
    inputs, expected = torch.load(folder / "expected.pt")
    model = jitkit.load(folder / f"{form}.pt")
    gaps = {name: gap(value, expected[name]) for name, value in behaviour(model, inputs, form != "frozen").items()}
    tuned = tune(model, inputs)
    assert gap(tuned, expected["eval"]) > 0, "training changed nothing"
    model.save(folder / f"{form}_tuned.pt", inputs)
    torch.save((gaps, tuned), folder / f"{form}_result.pt")


def sweep(name, folder, check_elsewhere=None, forms=FORMS):
    """The gaps of each form. "saved" is that between jitkit's tuned model and its file in torch.jit.load."""
    architecture = ARCHITECTURES[name]
    model, inputs = architecture.build(), architecture.inputs(BATCH, seed=1)
    for form in forms:
        compiled(model, form, architecture.inputs(1)).save(folder / f"{form}.pt")
    torch.save((inputs, behaviour(model, inputs)), folder / "expected.pt")
    if check_elsewhere:
        check_elsewhere(folder)
    rows = {}
    for form in forms:
        if not check_elsewhere:
            check(folder, form)
        gaps, tuned = torch.load(folder / f"{form}_result.pt")
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            rows[form] = {**gaps, "saved": gap(torch.jit.load(folder / f"{form}_tuned.pt")(*inputs), tuned)}
    return rows
