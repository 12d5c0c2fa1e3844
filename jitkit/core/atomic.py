"""Writing a file so that nothing half written ever has the target's name."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import rename_all


def check_writable(path: Path, sparing: Iterable[Path] = ()) -> None:
    """Refuse now what a later write to `path` would fail on, and a write to one of the job's other files."""
    try:
        if any(path.resolve() == other.resolve() for other in sparing):
            raise JitkitError(f"{path} is also the model, the data or the output of this command. Name another file.")
        if path.is_dir():
            raise JitkitError(f"Cannot write {path}: it is a folder. Name a file.")
        if path.exists() and not path.is_file():
            raise JitkitError(f"Cannot write {path}: it is a pipe or a device. Name a file.")
        if not path.parent.is_dir():
            raise JitkitError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it first.")
        os.rmdir(_staging_folder(path))
    except OSError as error:
        raise _write_error(path, error) from error


@contextmanager
def staged(path: Path, publish: Callable[[Path, Path], None] = rename_all) -> Iterator[Path]:
    """A path with the same name in a fresh folder beside `path`.

    If the block ends well, what it wrote there is moved into place by `publish`. Otherwise it is removed.
    """
    check_writable(path)
    folder = None
    try:
        folder = _staging_folder(path)
        yield folder / path.name
        _prepare(folder / path.name, path)
        publish(folder / path.name, path)
    except OSError as error:
        raise _write_error(path, error) from error
    finally:
        if folder is not None:
            shutil.rmtree(folder, ignore_errors=True)


def _staging_folder(path: Path) -> Path:
    return Path(tempfile.mkdtemp(prefix=".jitkit-", dir=path.parent))


def _write_error(path: Path, error: OSError) -> JitkitError:
    return JitkitError(f"Cannot write {path}: {error.strerror or error}. An existing file is left as it was.")


def _prepare(file: Path, target: Path) -> None:
    for written in filter(Path.is_file, file.parent.iterdir()):
        with written.open("r+b") as handle:
            os.fsync(handle.fileno())
    if target.exists() and not target.is_symlink():
        shutil.copymode(target, file)
