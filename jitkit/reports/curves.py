"""Logging a run to TensorBoard."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jitkit.core.results import Epoch
from jitkit_converters.errors import JitkitError


@contextmanager
def logged_to(folder: Path | None) -> Iterator[Callable[[Epoch], None] | None]:
    """A callback that logs each epoch; None without a folder."""
    if folder is None:
        yield None
        return
    try:
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter(str(folder))
    except ImportError as error:
        raise JitkitError("--tensorboard needs a package that is not installed: pip install tensorboard") from error
    except OSError as error:
        raise JitkitError(f"Cannot write to {folder}: {error.strerror}.") from error

    def log(epoch: Epoch) -> None:
        metrics = {f"val_{name}": value for name, value in epoch.metrics.items()}
        values = {"loss": epoch.loss, "val_loss": epoch.val_loss, "lr": epoch.lr} | metrics
        try:
            for name, value in values.items():
                if value is not None:
                    writer.add_scalar(name, value, epoch.epoch)
            writer.flush()
        except OSError as error:
            warnings.warn(f"Cannot log to {folder}: {error.strerror}. The run goes on.", stacklevel=1)

    try:
        yield log
    finally:
        with suppress(OSError):
            writer.close()
