"""`jitkit train`."""

from __future__ import annotations

import os
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jitkit.cli import options, output, process
from jitkit.cli.console import Console
from jitkit.cli.data_options import data_options
from jitkit.cli.recipe_options import recipe_of, recipe_options
from jitkit.core.progress import Silent
from jitkit.training.recipe import Recipe

if TYPE_CHECKING:
    from jitkit.training.tuning import Tuned


@click.command("train")
@click.argument("model", type=options.FILE)
@click.argument("data", type=options.FILE)
@click.option(
    "-o", "--output", "target", type=options.FILE, required=True, help="Where to save; its suffix is the format."
)
@recipe_options
@options.binding_options
@options.loss_option
@options.device_option
@click.option("--checkpoint-dir", type=options.FILE, help="Keep the run's state in this folder.")
@click.option("--resume", is_flag=True, help="Go on from the state in --checkpoint-dir.")
@click.option("--report", type=options.FILE, metavar="FILE.html", help="Write a page about the run.")
@click.option("--tensorboard", type=options.FILE, metavar="DIR", help="Log curves there (needs jitkit[tensorboard]).")
@data_options
@process.outliving_the_log()
@options.reporting
def command(**arguments: Any) -> dict[str, Any]:
    """Fine-tune MODEL on DATA and save it."""
    recipe = recipe_of({field.name: arguments.pop(field.name) for field in fields(Recipe)})
    if arguments["resume"] and arguments["checkpoint_dir"] is None:
        raise click.UsageError("--resume needs --checkpoint-dir.")
    process.import_torch_for_good()
    return train(recipe=recipe, **arguments)


def train(
    model: Path,
    data: Path,
    target: Path,
    recipe: Recipe,
    device: str,
    checkpoint_dir: Path | None = None,
    resume: bool = False,
    report: Path | None = None,
    tensorboard: Path | None = None,
    data_settings: dict[str, Any] | None = None,
    **binding: Any,
) -> dict[str, Any]:
    from jitkit.core.atomic import check_writable, side_files
    from jitkit.core.state import metadata_of
    from jitkit.data.reading import load_data
    from jitkit.data.settings import recorded_reading
    from jitkit.modalities.options import Options
    from jitkit.model import findings_of, load
    from jitkit.reports.curves import logged_to
    from jitkit.reports.page import write_report
    from jitkit.training import distributed
    from jitkit.training.checkpoint import FILE_NAME
    from jitkit.training.job import Request
    from jitkit.training.tuning import tune

    first, console = process.is_first(), Console()
    with distributed.joined(device) as chosen, logged_to(tensorboard if first else None) as log:
        loaded = load(model, chosen)
        named = [Path(value) for value in (binding.get("tokenizer"), (data_settings or {}).get("labels")) if value]
        beside = [folder / "tokenizer.json" for folder in (model.parent, model.parent / os.pardir)]
        inputs = (data, *named, *beside, *side_files(model), *([checkpoint_dir / FILE_NAME] if checkpoint_dir else []))
        distributed.from_first(lambda: check_writable(target, sparing=inputs))
        if report is not None:
            distributed.from_first(lambda: check_writable(report, sparing=(model, target, *inputs)))
        if first:
            output.show_findings(findings_of(loaded))
        splits = load_data(data, **(data_settings or {}), recorded=recorded_reading(metadata_of(loaded)))
        if recipe.fast:
            process.keep_freed_memory()
        request = Request(recipe, Options(**binding), checkpoint_dir, console if first else Silent())
        try:
            tuned = tune(loaded, splits, target, request, resume, log)
        finally:
            console.clear()
    if tuned is None:
        return {}
    if report is not None:
        before = None if tuned.history.start == "random head" else tuned.before
        write_report(report, f"{model.name} on {data.resolve().name}", tuned.after, before, tuned.history, tuned.notes)
    _show(tuned, report)
    return tuned.as_json() | {"choices": console.choices}


def _show(tuned: Tuned, report: Path | None) -> None:
    saved, history, after = tuned.saved, tuned.history, tuned.after.result
    output.show_findings(saved.findings)
    if history.best_epoch:
        why = "the last" if history.epochs[-1].val_loss is None else "the best by validation"
        output.say(f"Kept epoch {history.best_epoch}, {why}" + ("; stopped early." if history.stopped_early else "."))
    checked = f", checked in {saved.runtime} (largest difference {saved.max_abs_diff:.2g})" if saved.runtime else ""
    output.say(f"Saved {saved.path}{checked}.")
    if report is not None:
        output.say(f"Report: {report}")
    if history.start != "random head":
        output.say(f"Before: {tuned.before.headline()}" + (", with the solved head" * (history.start != "model")))
    where = f"{after.samples:,} {tuned.split} samples, in {after.runtime} on {after.device}"
    output.say(f"After:  {after.headline()} on {where}")
    if feeding := tuned.after.binding.preprocessor.instructions():
        output.say(f"To use {saved.path.name}: {feeding}")
    for note in tuned.notes:
        output.say(note)
    if tuned.diverged:
        output.note(f"Error: {tuned.diverged}")
