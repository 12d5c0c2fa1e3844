"""Which epoch's weights are kept. The starting weights compete as epoch 0."""

from collections.abc import Sequence

from jitkit.core.results import Epoch, Evaluation, Metric

_UNDECIDED_SAMPLES = 2
_SMALL_FOLD = 1000


def is_best(
    epochs: Sequence[Epoch], best: int, start: Evaluation | None, monitor: Metric | None, anneals: bool
) -> bool:
    """Whether the last of `epochs` takes the place of epoch `best`. Without validation, it does.

    A lead of up to two samples decides nothing, and the validation loss does. Under a rate that `anneals`, the
    later epoch wins such a tie. An epoch never replaces the start with a lower metric.
    """
    last = epochs[-1]
    if start is None or last.val_loss is None:
        return True
    margin = (_UNDECIDED_SAMPLES + 0.5) / start.samples if monitor and monitor.counts_samples else 0.0
    first = Epoch.at_start(start)
    if not last.beats(first, monitor) or (last.gain(first, monitor) < margin and last.val_loss >= start.loss):
        return False
    kept = epochs[best - 1] if best else first
    if not best or not margin or start.samples >= _SMALL_FOLD:
        return last.beats(kept, monitor)
    behind, kept_behind = (max(other.gain(each, monitor) for other in epochs) for each in (last, kept))
    return behind < margin and (anneals or kept_behind > margin or last.beats(kept, None))
