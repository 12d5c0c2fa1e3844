"""Programs from `torch.export.save`, read without torch's loader: see `archive`."""

from __future__ import annotations

import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from jitkit_converters.errors import JitkitError, UnsupportedError
from jitkit_converters.protocol import Description, Loaded, TensorSummary
from jitkit_converters.pt2.archive import Archive, Place, Unsafe, read_archive
from jitkit_converters.pt2.repairs import all_nodes
from jitkit_converters.pt2.runtime import compiled
from jitkit_converters.pt2.source_file import ProgramSourceFile
from jitkit_converters.pt2.translation import first_input
from jitkit_converters.torch_compat import own_modules

_HALVES = (torch.float16, torch.bfloat16)
# Stored JSON has whatever shape the file gives it, so these all mean "not as torch writes it".
_MALFORMED = (ArithmeticError, AttributeError, EOFError, LookupError, RuntimeError, StopIteration, SyntaxError)
_DAMAGED = (*_MALFORMED, TypeError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error)


def read(path: Path) -> Loaded:
    with _explained(path):
        return _load(path, *read_archive(path))


def describe(path: Path) -> Description:
    with _explained(path):
        archive, _ = read_archive(path)
        source_file, program = ProgramSourceFile(archive, None, None), archive.program
        targets = [node["target"] for node in all_nodes(program["graph_module"]["graph"])]
        return Description(
            f"pytorch {program.get('torch_version', '')}".strip(),
            {"schema": "{major}.{minor}".format_map(program["schema_version"])},
            source_file.loaded(nn.Module(), source_file.translation()).signature,
            dict(Counter(target.removeprefix("torch.ops.") for target in targets).most_common()),
            tuple(
                TensorSummary(name, place.shape, str(place.dtype).removeprefix("torch."), trains)
                for name, place in archive.places.items()
                for trains in [_trains(archive, name)]
            ),
            extra_files=tuple(name.removeprefix("extra/") for name in archive.entries if name.startswith("extra/")),
        )


def _load(path: Path, archive: Archive, tensors: dict[Place, Tensor]) -> Loaded:
    precisions = {
        archive.places[name].dtype for name in archive.parameters if archive.places[name].dtype.is_floating_point
    }
    half = precisions.pop() if len(precisions) == 1 and precisions.issubset(_HALVES) else None
    lead = (first_input(archive.program) or {}).get("sizes")
    source_file = ProgramSourceFile(archive, lead[0].get("as_int") if lead else None, half)
    translation = source_file.translation()
    if translation.missing:
        raise UnsupportedError(
            f"{path} uses what jitkit cannot run: {', '.join(translation.missing)}.\n"
            "Export the model again without it, or run the file with torch.export.load.",
            translation.missing,
        )
    parameters = ", ".join(["self", *translation.inputs])
    forward = compiled(f"def run({parameters}):\n    return self._program({parameters})\n", {})
    module = type("ExportedModel", (nn.Module,), {"forward": forward})()
    vars(module)["_program"] = compiled(translation.code, translation.scope)
    _attach(module, archive, tensors, half)
    return source_file.loaded(module.eval(), translation)


def _trains(archive: Archive, name: str) -> bool:
    dtype = archive.places[name].dtype
    return name in archive.parameters and name not in archive.fixed and (dtype.is_floating_point or dtype.is_complex)


def _attach(module: nn.Module, archive: Archive, tensors: dict[Place, Tensor], half: torch.dtype | None) -> None:
    specs = [next(iter(spec.items())) for spec in archive.program["graph_module"]["signature"]["input_specs"]]
    held = {fields[f"{kind}_name"]: fields for kind, fields in specs if f"{kind}_name" in fields}
    made: dict[Place, Tensor] = {}
    for key, fields in held.items():
        place = archive.places[key]
        if place not in made:
            tensor = tensors[place].float() if place.dtype == half else tensors[place]
            made[place] = nn.Parameter(tensor, _trains(archive, key)) if "parameter_name" in fields else tensor
        *above, name = key.split(".")
        owner = module
        for part in above:
            if part not in own_modules(owner):
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        if isinstance(parameter := made[place], nn.Parameter):
            owner.register_parameter(name, parameter)
        else:
            owner.register_buffer(name, made[place], persistent=bool(fields.get("persistent")))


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
