"""Logging a run to TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from jitkit.training.history import Epoch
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
        for name in ("loss", "val_loss", "val_accuracy", "lr"):
            if (value := getattr(epoch, name)) is not None:
                writer.add_scalar(name, value, epoch.epoch)
        writer.flush()

    with writer:
        yield log
