"""Moving a staged model and its side file into place, so that a kill at any moment leaves a whole model."""

import glob
import itertools
import mmap
import os
import secrets
import shutil
from pathlib import Path

from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.file import external_data, protos
from jitkit_converters.protocol import flushed

_INTERIM = ".interim-"


def publish(staged: Path, target: Path) -> None:
    """Replace `target` by `staged`, which lies with its side files in a folder of its own on the same disk.

    Two files cannot be renamed at once. So where the old model uses the name that the new side file needs, a copy of
    the new model, with a side file under a passing name, takes the old one's place first.
    """
    parts = [path for path in staged.parent.iterdir() if path != staged]
    old = _own_side_files(target)
    names = {part.name: _free_name(part.name, target, old, single=len(parts) == 1) for part in parts}
    if any(name != final for name, final in names.items()):
        staged = _relocated(staged, names)
    for part in parts:
        if target.with_name(names[part.name]).is_file():
            shutil.copymode(target.with_name(names[part.name]), part)
    if old.intersection(names.values()):
        _publish_interim(staged, target, {final: staged.with_name(name) for name, final in names.items()})
    for part in parts:
        os.replace(part, target.with_name(names[part.name]))
    os.replace(staged, target)
    leftovers = target.parent.glob(f"{glob.escape(target.name)}{_INTERIM}*")
    for path in (*leftovers, *map(target.with_name, old.difference(names.values()))):
        path.unlink(missing_ok=True)


def _publish_interim(staged: Path, target: Path, parts: dict[str, Path]) -> None:
    passing = {name: f"{target.name}{_INTERIM}{secrets.token_hex(4)}-{name}" for name in parts}
    interim = _relocated(staged, passing)
    for name, part in parts.items():
        # A hard link would cost nothing, but onnx refuses a side file that has two.
        flushed(shutil.copyfile(part, staged.with_name(passing[name])), like=part)
    for name in passing.values():
        os.replace(staged.with_name(name), target.with_name(name))
    os.replace(interim, target)


def _own_side_files(target: Path) -> set[str]:
    """The files beside `target` that it uses and no other model there does."""
    if not target.is_file() or not _mentions(target, "location"):
        return set()
    try:
        names = external_data.locations(protos.parse(target))
    except JitkitError:
        return set()
    beside = {name for name in names if isinstance(name, str) and name not in ("", "..") and Path(name).name == name}
    # An interrupted save leaves the model on its passing name, and the side file that it was to replace.
    beside |= {name.split(_INTERIM)[-1].partition("-")[2] for name in beside if _INTERIM in name} - {""}
    files = {name for name in beside - {target.name} if target.with_name(name).is_file()}
    return {name for name in files if not _used_by_others(name, target)}


def _free_name(name: str, target: Path, old: set[str], *, single: bool) -> str:
    """The name for a side file: that of the one it replaces, or else one that overwrites nothing."""
    lasting = [item for item in old if _INTERIM not in item]
    if single and len(lasting) == 1:
        return lasting[0]
    stem, suffix = os.path.splitext(name)
    candidates = itertools.chain([name], (f"{stem}.{number}{suffix}" for number in itertools.count(2)))
    return next(item for item in candidates if item in old or not os.path.lexists(target.with_name(item)))


def _used_by_others(name: str, target: Path) -> bool:
    others = [path for path in target.parent.iterdir() if ".onnx" in path.name.lower() and path.is_file()]
    return any(path.name not in (target.name, name) and _names_side_file(path, name) for path in others)


def _names_side_file(path: Path, name: str) -> bool:
    try:
        return (
            not path.name.endswith("data")
            and _mentions(path, name)
            and name in external_data.locations(protos.parse(path))
        )
    except (JitkitError, OSError):
        return False


def _mentions(path: Path, text: str) -> bool:
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(text.encode()) >= 0


def _relocated(staged: Path, renamed: dict[str, str]) -> Path:
    """A copy beside `staged` that has other names for its side files."""
    model, copy = protos.parse(staged), staged.with_name(f"model{_INTERIM}{secrets.token_hex(4)}")
    external_data.relocate(model, renamed)
    copy.write_bytes(model.SerializeToString())
    return flushed(copy, like=staged)
