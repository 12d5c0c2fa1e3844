"""Writing a detector with other classes: its class tensors, and the reshapes, splits and slices that follow them."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from jitkit_converters.protocol import Loaded
from jitkit_converters.pt2.repairs import SHAPED, Json, arguments, nodes_after, operator_name
from jitkit_converters.pt2.source_file import ProgramSourceFile
from jitkit_converters.resizing import OPEN_END, Kind, SizeChanges


def write_resized(loaded: Loaded, tensors: Mapping[str, Tensor], changes: SizeChanges, path: Path) -> None:
    source = loaded.source_file
    assert isinstance(source, ProgramSourceFile)
    program = copy.deepcopy(source.archive.program)
    for node in nodes_after(program, tensors):
        for kind, sizes in _lists(node):
            for position, growth in changes.of(kind, [size.get("as_int") for size in sizes]).items():
                sizes[position]["as_int"] += growth
    edited = replace(source, archive=replace(source.archive, program=program))
    edited.resize_head(loaded.module, tensors, 0, 0).source_file.write(loaded.module, path, None)


def _lists(node: Json) -> Iterator[tuple[Kind, list[Json]]]:
    """Each size as an argument of its own, to change in place."""
    name, given = operator_name(node), arguments(node)
    if name == "slice":
        yield "range", [given.get("start", {"as_int": 0}), given.get("end", {"as_int": OPEN_END})]
    elif sizes := given.get(SHAPED.get(name, "")) or given.get("split_sizes") or given.get("split_size"):
        if "as_ints" in sizes:
            sizes["as_sym_ints"] = [{"as_int": size} for size in sizes.pop("as_ints")]
        yield "shape" if name in SHAPED else "parts", sizes.get("as_sym_ints", [])
