"""`jitkit doctor`."""

import textwrap
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from jitkit import __version__
from jitkit.checks.doctor.verdict import Verdict
from jitkit.cli import options, output

_MARKS = {"passed": "ok", "note": "note", "failed": "FAILED"}


@click.command("doctor")
@click.argument("path", metavar="[MODEL]", type=options.FILE, required=False)
@options.input_shape_option
@options.device_option
@options.seed_option
@options.reporting
def command(path: Path | None, input_shapes: tuple[str, ...], device: str, seed: int) -> dict[str, Any]:
    """Check that this machine, and a model, train correctly.

    Every device is checked, or the one that --device names. The exit status is 1 if a check fails.
    """
    from jitkit.checks.doctor import machine
    from jitkit.checks.doctor.diagnosis import Diagnosis
    from jitkit.core.devices import resolve_device
    from jitkit.model import findings_of, load
    from jitkit.probing.inputs import runnable_inputs
    from jitkit.probing.running import spelled_inputs

    chosen = resolve_device(device)
    model = load(path, chosen) if path else None
    inputs = runnable_inputs(model, input_shapes, seed) if model is not None else ()
    versions, devices = {"jitkit": __version__, **machine.versions()}, machine.devices()
    output.say("Versions: " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    output.say("Devices: " + "; ".join(f"{name} ({kind})" for name, kind in devices.items()) + "\n")
    providers, verdicts = machine.check_runtimes(versions)
    _show(verdicts)
    for name in devices if device == "auto" else [str(chosen)]:
        verdicts += _show(machine.check_device(name))
    result: dict[str, Any] = {"versions": versions, "devices": devices, "providers": providers, "no_gradient": []}
    if model is not None:
        output.say(f"\n{path} on {chosen}, with made-up inputs {spelled_inputs(inputs)}:")
        diagnosis = Diagnosis(model, inputs, seed)
        verdicts += _show(diagnosis)
        findings = findings_of(model)
        output.show_findings(findings)
        result |= {"no_gradient": diagnosis.gradients.no_gradient, "findings": list(map(asdict, findings))}
    failed = [verdict.name for verdict in verdicts if verdict.status == "failed"]
    output.say(f"\nFailed: {', '.join(failed)}." if failed else "\nNo check failed.")
    return {"ok": not failed, **result, "checks": list(map(asdict, verdicts))}


def _show(verdicts: Iterable[Verdict]) -> list[Verdict]:
    shown = []
    for verdict in verdicts:
        first, *evidence = verdict.message.splitlines()
        lead = f"{_MARKS[verdict.status]:<7}{verdict.name:<21}"
        output.say(textwrap.fill(output.plain(first), 116, initial_indent=lead, subsequent_indent=" " * len(lead)))
        for line in evidence:
            output.say(" " * 7 + line)
        shown.append(verdict)
    return shown
