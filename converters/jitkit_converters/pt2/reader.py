"""Programs from `torch.export.save`, read without torch's loader: see `archive`."""

from __future__ import annotations

import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import Description, Loaded, TensorSummary
from jitkit_converters.pt2.archive import Unsafe, read_archive
from jitkit_converters.pt2.source_file import ProgramSourceFile, load

# Stored JSON has whatever shape the file gives it, so these all mean "not as torch writes it".
_MALFORMED = (ArithmeticError, AttributeError, EOFError, LookupError, RuntimeError, StopIteration, SyntaxError)
_DAMAGED = (*_MALFORMED, TypeError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error)


def read(path: Path) -> Loaded:
    with _explained(path):
        return load(path, *read_archive(path))


def describe(path: Path) -> Description:
    with _explained(path):
        archive, _ = read_archive(path)
        source_file, program = ProgramSourceFile(archive, None, None), archive.program
        targets = _operators(program["graph_module"]["graph"])
        return Description(
            f"pytorch {program.get('torch_version', '')}".strip(),
            {"schema": "{major}.{minor}".format_map(program["schema_version"])},
            source_file.loaded(nn.Module(), source_file.translation()).signature,
            dict(Counter(target.removeprefix("torch.ops.") for target in targets).most_common()),
            tuple(
                TensorSummary(name, place.shape, str(place.dtype).removeprefix("torch."), trains)
                for name, place in archive.places.items()
                for trains in [name in archive.parameters - archive.fixed and place.dtype.is_floating_point]
            ),
            extra_files=tuple(name.removeprefix("extra/") for name in archive.entries if name.startswith("extra/")),
        )


def _operators(graph: dict[str, Any]) -> Iterator[str]:
    for node in graph["nodes"]:
        yield node["target"]
        for inner in filter(None, (given["arg"].get("as_graph") for given in node["inputs"])):
            yield from _operators(inner["graph"])


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except Unsafe as content:
        raise JitkitError(
            f"{path} holds {content}, which torch's loader would run as code. None of it was run.\n"
            "Check where the file came from; if you made it, export a module that holds only plain tensors."
        ) from content
    except _DAMAGED as error:
        cause = f"{type(error).__name__}: {ascii(str(error))[1:-1][:200]}"
        raise JitkitError(
            f"{path} is a damaged .pt2 file ({cause}).\nCopy or download it again; if it stays so, export it again."
        ) from error
