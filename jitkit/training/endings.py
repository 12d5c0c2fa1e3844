"""What a user must hear last about a run that ended without an error."""

from collections.abc import Iterator

from jitkit.core.results import Epoch, Evaluation
from jitkit.tasks.protocol import Task
from jitkit.training.history import History


def kept_start(history: History, task: Task) -> str | None:
    """If the starting weights won."""
    if history.best_epoch or history.initial is None or not history.epochs:
        return None
    if history.start == "solved head":
        return "Kept epoch 0, the starting weights with the solved head: no epoch beat them on the validation data."
    first, monitor = Epoch.at_start(history.initial), task.monitor
    closest = max(history.epochs, key=lambda epoch: epoch.gain(first, monitor))
    worse = ""
    if monitor is not None and closest.gain(first, monitor) < 0:
        before, after = (f"{epoch.metrics[monitor.name]:{monitor.format}}" for epoch in (first, closest))
        worse = f" Training made the model worse: its {monitor.label} went from {before} to {after} at best."
        worse += " Try a lower --lr, or more data."
    return f"Kept epoch 0, the starting weights: no epoch beat them on the validation data.{worse}"


def ended_at_chance(history: History, task: Task, result: Evaluation) -> str | None:
    if not history.epochs or not task.at_chance(result):
        return None
    return f"The model ends at chance ({result.headline()}). {next(_causes(history, task, result))}"


def _causes(history: History, task: Task, result: Evaluation) -> Iterator[str]:
    """The likeliest first."""
    first, last, start = history.epochs[0], history.epochs[-1], history.initial
    if history.validation is not None and not task.at_chance(history.validation):
        yield "It does better on the validation data, so the test split likely differs in its labels or its inputs."
    if start is not None and (first.loss > 1.5 * start.loss or last.loss > 1.2 * first.loss):
        yield "The loss rose, so the rate is likely too high. Try a tenth of it with --lr."
    if history.start == "solved head" or (last.val_loss is not None and last.loss < 0.7 * last.val_loss):
        yield "The labels likely do not follow from the inputs as they are fed. Check both, or add data."
    if start is not None and last.val_loss is not None and abs(last.val_loss - start.loss) < 0.01 * start.loss:
        yield "The loss hardly moved, so the rate is likely too low or the run too short. Try --lr or --epochs."
    yield "Likely causes are a rate that is too high (--lr), too few steps, or labels that do not match the inputs."
