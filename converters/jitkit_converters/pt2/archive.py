"""The entries of a .pt2 file, checked and parsed with nothing in them run.

torch's own loader unpickles objects, evaluates stored size expressions and compiles stored guards, so it is never
given a file. Content that would run there is refused here too, since a saved file would carry it along.
"""

import ast
import io
import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jitkit_converters.errors import JitkitError

MAX_ENTRIES = 500_000
MAX_EXPANSION = 200
FREE_BYTES = 256 << 20
MAX_GRAPH_BYTES = 512 << 20
METADATA = "extra/jitkit.json"

# The numbering of torch's export schema, which starts at 1.
_DTYPE_NAMES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool bfloat16"
_NEWER_DTYPE_NAMES = "uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu uint32 uint64"
DTYPES: dict[int, torch.dtype] = {
    number: getattr(torch, name)
    for first, names in ((1, _DTYPE_NAMES), (28, _NEWER_DTYPE_NAMES))
    for number, name in enumerate(names.split(), first)
}

_SIZE_WORDS = re.compile(
    r"[su]\d+|z?u?f\d+|oo|zoo|int_oo|true|false|floor|ceiling|min|max|abs|round|int|float|math|torch"
    r"|size|stride|storage_offset|shape|ndim|dim|numel|trunc|ceil|sqrt|isfinite|_?sym_[a-z]+"
)
_SIZE_SYNTAX = (ast.Expression, ast.Call, ast.keyword, ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Tuple)
_SIZE_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Load)
_SIZE_SIGNS = (ast.operator, ast.unaryop, ast.boolop, ast.cmpop)


class Unsafe(Exception):
    """Content that would run as code in torch's loader."""


@dataclass(frozen=True)
class Place:
    """Where a tensor lies in an entry."""

    entry: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def within(self, raw: Tensor) -> Tensor:
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=self.dtype)
        return raw.view(self.dtype).as_strided(self.shape, self.strides, self.offset)


@dataclass(frozen=True)
class Archive:
    entries: dict[str, bytes | int]
    """In the file's order; one that holds tensors is kept as its size alone."""
    program_entry: str
    program: dict[str, Any]
    places: dict[str, Place]
    parameters: frozenset[str]
    sample_inputs: Any
    fixed: frozenset[str] = frozenset()
    """The parameters with `requires_grad` off, where others have it on."""


def read_archive(path: Path) -> tuple[Archive, dict[Place, Tensor]]:
    with zipfile.ZipFile(path) as file:
        infos = entries_of(file, path)
        name = _program_name(infos, path)
        program_entry = f"models/{name}.json"
        program = json.loads(file.read(infos[program_entry]))
        _check_expressions(program)
        places, parameters, learning = {}, set(), set()
        for folder in ("weights", "constants"):
            for key, payload in json.loads(file.read(infos[f"data/{folder}/{name}_{folder}_config.json"]))[
                "config"
            ].items():
                places[key] = _place(key, f"data/{folder}", payload)
                parameters.update([key] if payload["is_param"] else [])
                learning.update([key] if payload["is_param"] and payload["tensor_meta"].get("requires_grad") else [])
        by_entry: dict[str, list[Place]] = {}
        for place in dict.fromkeys(places.values()):
            by_entry.setdefault(place.entry, []).append(place)
        tensors = {
            place: tensor for entry, held in by_entry.items() for place, tensor in _load(file, infos[entry], held)
        }
        entries = {key: info.file_size if key in by_entry else file.read(info) for key, info in infos.items()}
    samples = _sample_inputs(entries.get(f"data/sample_inputs/{name}.pt"))
    fixed = frozenset(parameters - learning if learning else ())
    return Archive(entries, program_entry, program, places, frozenset(parameters), samples, fixed), tensors


def entries_of(file: zipfile.ZipFile, path: Path) -> dict[str, zipfile.ZipInfo]:
    infos = file.infolist()
    unpacked = sum(info.file_size for info in infos)
    graph = sum(info.file_size for info in infos if info.filename.endswith(".json"))
    if (
        len(infos) > MAX_ENTRIES
        or graph > MAX_GRAPH_BYTES
        or unpacked > max(FREE_BYTES, MAX_EXPANSION * path.stat().st_size)
    ):
        raise JitkitError(
            f"{path} is beyond jitkit's limits: its {len(infos):,} entries unpack to {unpacked:,} bytes.\n"
            "No ordinary model comes near them, so check where the file came from."
        )
    for info in infos:
        if info.CRC == 0:
            del info.CRC  # Some builds of torch write no checksums; zipfile checks one only where it is set.
    return {info.filename.partition("/")[2] or info.filename: info for info in infos if not info.is_dir()}


def _program_name(infos: dict[str, zipfile.ZipInfo], path: Path) -> str:
    names = [match[1] for entry in infos if (match := re.fullmatch(r"models/(.+)\.json", entry))]
    if any(entry.startswith("data/aotinductor/") for entry in infos):
        raise Unsafe("compiled code from AOTInductor")
    if "serialized_exported_program.json" in infos or any(f"data/weights/{name}.pt" in infos for name in names):
        raise JitkitError(
            f"{path} has the .pt2 layout of torch 2.8 and before, whose weights are pickled.\nIf you trust it, load "
            "it with torch.export.load and save it again with torch.export.save in a newer torch."
        )
    if len(names) != 1:
        raise JitkitError(f"{path} holds {len(names)} exported programs. Save one alone, with torch.export.save.")
    return names[0]


def _place(key: str, folder: str, payload: dict[str, Any]) -> Place:
    if payload["use_pickle"] or not re.fullmatch(r"(weight|tensor)_\d+", payload["path_name"]):
        raise Unsafe(f"a pickled object ({key[:80]!r})")
    meta = payload["tensor_meta"]
    shape, strides = (tuple(int(size["as_int"]) for size in meta[part]) for part in ("sizes", "strides"))
    return Place(
        f"{folder}/{payload['path_name']}", DTYPES[meta["dtype"]], shape, strides, meta["storage_offset"]["as_int"]
    )


def _load(file: zipfile.ZipFile, info: zipfile.ZipInfo, places: list[Place]) -> Iterator[tuple[Place, Tensor]]:
    raw = torch.empty(info.file_size, dtype=torch.uint8)
    with file.open(info) as entry:
        for piece in raw.split(1 << 24):
            if entry.readinto(piece.numpy().data) != len(piece):  # type: ignore[attr-defined]
                raise EOFError(f"{info.filename} is cut short")
    if sum(torch.Size(place.shape).numel() for place in places) > max(FREE_BYTES, MAX_EXPANSION * len(raw)):
        raise ValueError(f"{info.filename} is far smaller than the tensors that it is said to hold")
    for place in places:
        tensor = place.within(raw)
        whole = len(places) == 1 and tensor.is_contiguous() and tensor.nbytes == len(raw)
        yield place, tensor.detach() if whole else tensor.clone()


def _sample_inputs(data: bytes | int | None) -> Any:
    if not isinstance(data, bytes) or not data:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise Unsafe("pickled objects among its sample inputs") from error


def _check_expressions(program: dict[str, Any]) -> None:
    expressions = {*program.get("guards_code", ()), *program["range_constraints"]}
    pending: list[Any] = [program]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            expressions.update([item["expr_str"]] if "expr_str" in item else [])
            pending.extend(item.values())
        elif isinstance(item, list):
            pending.extend(item)
    for text in expressions:
        if not _is_about_sizes(text):
            raise Unsafe(f"a guard or size expression that is not mere arithmetic ({text[:80]!r})")


def _is_about_sizes(text: str) -> bool:
    try:
        tree = ast.parse(text.strip(), mode="eval")
    except (SyntaxError, ValueError):
        return False
    inert = {id(each) for node in ast.walk(tree) for each in _kept_as_text(node)}
    for node in ast.walk(tree):
        word = node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None
        if not isinstance(node, _SIZE_SYNTAX + _SIZE_OPERATIONS + _SIZE_SIGNS):
            return False
        is_of_sympy = isinstance(node, ast.Name) and node.id[0].isupper()
        if word is not None and not is_of_sympy and not _SIZE_WORDS.fullmatch(word):
            return False
        # sympy evaluates a string that one of its functions is given.
        if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes) and id(node) not in inert:
            return False
    return True


def _kept_as_text(node: ast.AST) -> list[ast.expr]:
    """Where a string may stand: as a key of the inputs, in a comparison, or as the name or digits of a symbol."""
    if isinstance(node, ast.Subscript):
        root: ast.expr = node
        while isinstance(root, ast.Subscript):
            root = root.value
        return [node.slice] if isinstance(root, ast.Name) and root.id == "L" else []
    if isinstance(node, ast.Compare):
        given = [node.left, *node.comparators]
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in ("Symbol", "Float"):
        given = node.args[:1]
    else:
        return []
    return [each for each in given if re.fullmatch(r"\w*|[-+\d.e]+", str(getattr(each, "value", "")))]
