"""Weights from a file, put into a model by name."""

from __future__ import annotations

import copy
import os
import zipfile
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from jitkit.adapt.head import replace_head
from jitkit.core.metadata import ModelMetadata
from jitkit.core.state import find_state, name_of
from jitkit.probing.inputs import working_inputs
from jitkit.probing.outputs import find_output
from jitkit_converters import detection, formats, weights
from jitkit_converters.errors import JitkitError, listed
from jitkit_converters.export.names import identifier
from jitkit_converters.protocol import Finding

_WRAPPERS = ("module.", "_orig_mod.")  # What DataParallel and torch.compile put before each name.
_COUNTER = "num_batches_tracked"


def load_weights(model: nn.Module, path: str | os.PathLike[str], *, strict: bool = True) -> list[Finding]:
    """Put a state dict, a safetensors file, a libtorch tensor archive or another model's weights into `model`.

    Names that are missing, extra or of another shape are listed in a refusal that changes nothing. Without
    `strict`, the tensors that fit are loaded and the others are listed in a finding.
    """
    file = Path(path)
    given, state = _in_own_names(_read(file), weights.tensors_of(model)), find_state(model)
    record, findings = _record_in(file)
    if state is not None and record is not None:
        _follow_new_head(model, given, record)
    own = weights.tensors_of(model)
    fitting = {name: tensor for name, tensor in given.items() if name in own and tensor.shape == own[name].shape}
    fitting = {name: tensor for name, tensor in fitting.items() if _same_kind(name, tensor, own[name])}
    problems = _problems(own, given, fitting)
    if problems and (strict or not fitting):
        advice = "Give --partial (strict=False) to load those that fit." if fitting else "None of its tensors fits."
        raise JitkitError("\n".join([f"The weights in {file} do not fit {name_of(model)}.", *problems, advice]))
    with torch.no_grad():
        for name, tensor in fitting.items():
            own[name].copy_(tensor)
    if state is not None and record is not None and not problems:
        state.metadata = record
    message = f"{len(fitting)} of {len(own)} tensors came from {file.name}. {' '.join(problems)}"
    return [*findings, Finding("weights_partial", message)] if problems else findings


def _same_kind(name: str, given: Tensor, own: Tensor) -> bool:
    """Only the precision may differ: integers in place of floats are quantized weights without their scale."""
    if given.is_meta or given.is_quantized or given.layout != own.layout:
        return False
    kinds = {(each.is_floating_point(), each.is_complex()) for each in (given, own)}
    return len(kinds) == 1 or name.endswith(_COUNTER)


def _kind(tensor: Tensor) -> str:
    kind = "no data" if tensor.is_meta else tensor.dtype if tensor.layout == torch.strided else tensor.layout
    return str(kind).removeprefix("torch.")


def _record_in(file: Path) -> tuple[ModelMetadata | None, list[Finding]]:
    """Weights that jitkit trained say how to feed them."""
    text = weights.header(file).get("jitkit")
    try:
        return None if text is None else ModelMetadata.from_json(text), []
    except JitkitError as error:
        message = f"jitkit's record in {file.name} is ignored: {error}. Give --normalize, or upgrade jitkit."
        return None, [Finding("record_unreadable", message)]


def _follow_new_head(model: nn.Module, given: dict[str, Tensor], record: ModelMetadata) -> None:
    """Give the model the new head that these weights were trained with, if that is all they differ in."""
    own = weights.tensors_of(model)
    if own.keys() != given.keys() or any(given[name].dim() != tensor.dim() for name, tensor in own.items()):
        return
    sizes = {pair for name in own for pair in zip(own[name].shape, given[name].shape, strict=True)}
    changes = [(old, new) for old, new in sizes if old != new]
    shapes = [(2, *record.input_shape)] if record.input_shape else None
    if len(changes) != 1 or (inputs := working_inputs(model, shapes) or working_inputs(model)) is None:
        return
    with suppress(JitkitError):
        ending = find_output(model, inputs, record.output)
        if ending.num_classes != changes[0][0]:
            return
        # A hidden layer may have changed by the same sizes, and a refusal must leave the head as it is.
        replace_head(trial := copy.deepcopy(model), inputs, ending, changes[0][1], seed=0)
        if all(tensor.shape == given[name].shape for name, tensor in weights.tensors_of(trial).items()):
            replace_head(model, inputs, ending, changes[0][1], seed=0)


def _read(file: Path) -> dict[str, Tensor]:
    try:
        if file.is_file() and weights.is_safetensors(file):
            return weights.read_safetensors(file)
        if file.is_file() and _is_from_torch_save(file):
            return weights.read_state_dict(file)
    except OSError as error:
        raise JitkitError(f"Cannot read {file}: {error.strerror or error}.") from error
    if detection.detect(file) == "torchscript":
        from jitkit_converters.torchscript import read_tensors

        return dict(read_tensors(file))
    return dict(formats.read(file).module.state_dict())


def _is_from_torch_save(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        with file.open("rb") as opened:
            return opened.read(1) == b"\x80"
    return "data.pkl" in names and "constants.pkl" not in names


def _in_own_names(given: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, Tensor]:
    for prefix in _WRAPPERS:
        if all(name.startswith(prefix) for name in given) and own.keys().isdisjoint(given):
            given = {name.removeprefix(prefix): tensor for name, tensor in given.items()}
    # tch-rs stores "|" for each dot, and jitkit's own Python source has identifiers for ONNX's names.
    respelled: dict[str, list[str]] = {}
    for name in own.keys() - given.keys():
        tidy = ".".join(part if part.isdigit() else identifier(part, "weight") for part in name.split("."))
        for spelling in {name.replace(".", "|"), tidy}:
            respelled.setdefault(spelling, []).append(name)
    renames = {spelling: names[0] for spelling, names in respelled.items() if len(names) == 1 and spelling not in own}
    return {renames.get(name, name): tensor for name, tensor in given.items()}


def _problems(own: dict[str, Tensor], given: dict[str, Tensor], fitting: dict[str, Tensor]) -> list[str]:
    covered: dict[int, str] = {}
    unequal = []
    for name in fitting:
        twin = covered.setdefault(id(own[name]), name)
        if twin != name and not torch.equal(fitting[twin], fitting[name]):
            unequal.append(f"{twin} and {name}")
    # A count of batches changes no output, and ONNX has none.
    kinds = {
        "Missing": [n for n, t in own.items() if n not in given and id(t) not in covered and not n.endswith(_COUNTER)],
        "Extra": [name for name in given if name not in own and not name.endswith(_COUNTER)],
        "Of another shape": [
            f"{name} ({list(given[name].shape)} in the file, {list(own[name].shape)} in the model)"
            for name in given
            if name in own and given[name].shape != own[name].shape
        ],
        "Of another kind": [
            f"{name} ({_kind(given[name])} in the file, {_kind(own[name])} in the model)"
            for name in given
            if name in own and not _same_kind(name, given[name], own[name])
        ],
        "One tensor in the model, but unequal in the file": unequal,
    }
    return [f"{kind}: {listed(names, 20)}." for kind, names in kinds.items() if names]
