"""Writing a file so that nothing half written ever has the target's name."""

import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from jitkit_converters.detection import detect
from jitkit_converters.errors import JitkitError
from jitkit_converters.formats import FORMATS
from jitkit_converters.protocol import flushed, rename_all

_PREFIX, _LOCK = ".jitkit-", ".lock"
_STARTING_SECONDS = 60
"""A staging folder with nothing in it yet may be one whose maker is about to lock it."""
_REPORTS = (".html", ".htm")


def check_writable(path: Path, sparing: Iterable[Path] = ()) -> None:
    """Refuse now what a later write to `path` would fail on, and a write to one of the job's other files.

    A folder in `sparing` stands for what is in it, earlier models and reports aside.
    """
    try:
        if other := next((other for other in sparing if _covers(other, path)), None):
            raise JitkitError(
                f"{path} is also the model, the data or the output of this command, or a part of one ({other}). "
                "Name another file."
            )
        if path.is_dir():
            raise JitkitError(f"Cannot write {path}: it is a folder. Name a file.")
        if path.exists() and not path.is_file():
            raise JitkitError(f"Cannot write {path}: it is a pipe or a device. Name a file.")
        if not path.parent.is_dir():
            raise JitkitError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it first.")
        os.rmdir(_new_folder(path.parent))
    except OSError as error:
        raise _write_error(path, error) from error


def side_files(model: Path) -> list[Path]:
    """None of a file that is no model."""
    with suppress(JitkitError, OSError):
        return [model.parent / name for name in detect(model).side_files(model)]
    return []


def _covers(other: Path, path: Path) -> bool:
    if path.resolve() == other.resolve() or not path.is_file():
        return path.resolve() == other.resolve()
    if not other.is_dir():
        return any(each.exists() and path.samefile(each) for each in (other, *side_files(other)))
    results = (*_REPORTS, *(suffix for each in FORMATS.values() for suffix in each.suffixes))
    return path.suffix.lower() not in results and other.resolve() in (path.parent.resolve() / path.name).parents


@contextmanager
def staged(path: Path, publish: Callable[[Path, Path], None] = rename_all, *, sweep: bool = True) -> Iterator[Path]:
    """A path with the same name in a fresh folder beside `path`.

    If the block ends well, what it wrote there is moved into place by `publish`. Otherwise it is removed.
    """
    check_writable(path)
    try:
        if sweep:
            clear_abandoned(path.parent)
        with scratch_folder(path.parent) as folder:
            yield folder / path.name
            _prepare(folder / path.name, path)
            publish(folder / path.name, path)
    except OSError as error:
        raise _write_error(path, error) from error


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """An empty folder on the same disk, locked so that others can tell when its maker has died."""
    folder = _new_folder(parent)
    try:
        with FileLock(folder / _LOCK):
            (folder / "files").mkdir()
            yield folder / "files"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def clear_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # Held by a living process, another user's, or just gone.
            starting = set(os.listdir(folder)) <= {_LOCK} and time.time() - folder.stat().st_mtime < _STARTING_SECONDS
            if not starting and not folder.is_symlink():
                with FileLock(folder / _LOCK, timeout=0):
                    pass
                shutil.rmtree(folder)


@contextmanager
def owned(folder: Path) -> Iterator[None]:
    """The system releases the lock when the process ends, however it ends."""
    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise JitkitError(f"Another run is using {folder}. Wait for it, or name another folder.") from None
    except OSError as error:
        raise _write_error(folder, error) from error
    try:
        yield
    finally:
        lock.release()


def _new_folder(parent: Path) -> Path:
    folder = parent / f"{_PREFIX}{secrets.token_hex(6)}"
    # On Windows, files would inherit a folder's owner-only access, and keep it when they are moved out.
    folder.mkdir(0o777 if os.name == "nt" else 0o700)
    return folder


def _write_error(path: Path, error: OSError) -> JitkitError:
    return JitkitError(f"Cannot write {path}: {error.strerror or error}. An existing file is left as it was.")


def _prepare(file: Path, target: Path) -> None:
    for written in filter(Path.is_file, file.parent.iterdir()):
        replaced = (target.with_name(written.name), target)  # A new side file is as private as its model.
        flushed(written, like=next((each for each in replaced if each.is_file() and not each.is_symlink()), None))
