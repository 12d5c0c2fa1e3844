"""Weights alone: written to a file, and put from one into a model by name."""

from __future__ import annotations

import copy
import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from jitkit.adapt.head import replace_head
from jitkit.core.metadata import ModelMetadata
from jitkit.core.state import find_state, metadata_of, name_of
from jitkit.probing.inputs import working_inputs
from jitkit.probing.maps import find_scores
from jitkit.runtime.adoption import read_metadata
from jitkit.saving.attached_head import follow_attached_head
from jitkit.saving.writing import Saved, Verified, write_verified
from jitkit_converters import weights
from jitkit_converters.detection import detect
from jitkit_converters.errors import JitkitError, listed
from jitkit_converters.export.names import identifier
from jitkit_converters.protocol import Finding, Format

_WRAPPERS = ("module.", "_orig_mod.")  # What DataParallel and torch.compile put before each name.
_COUNTER = "num_batches_tracked"


def save_weights(module: nn.Module, path: Path, target: Format) -> Saved:
    tensors = weights.tensors_of(module)
    if not tensors:
        raise JitkitError(f"{name_of(module)} has no weights to write to {path.name}. Choose a format that holds code.")

    def write(file: Path) -> list[Finding]:
        weights.write(tensors, file, metadata_of(module).to_json())
        return []

    def verify(file: Path) -> Verified:
        if changed := changed_tensors(tensors, weights.read_safetensors(file)):
            raise JitkitError(f"{path} was not written: {listed(changed)} came back changed. Check the disk.")
        return target.runtime, 0.0, []

    return write_verified(module, path, target, write, verify)


def changed_tensors(before: dict[str, Tensor], after: dict[str, Tensor]) -> list[str]:
    return [name for name in before if name not in after or not torch.equal(_bytes(before[name]), _bytes(after[name]))]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)


def load_weights(model: nn.Module, path: str | os.PathLike[str], *, strict: bool = True) -> list[Finding]:
    """Put a state dict, a safetensors file, a libtorch tensor archive or another model's weights into `model`.

    Names that are missing, extra or of another shape are listed in a refusal that changes nothing. Without
    `strict`, the tensors that fit are loaded and the others are listed in a finding.
    """
    file = Path(path)
    given, state = _in_own_names(_read(file), weights.tensors_of(model)), find_state(model)
    metadata, findings = read_metadata(weights.header(file).get("jitkit"), file.name)
    if state is not None and metadata is not None:
        follow_attached_head(model, given, metadata)
        _follow_new_head(model, given, metadata)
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
    if state is not None and metadata is not None and not problems:
        state.metadata = metadata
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


def _follow_new_head(model: nn.Module, given: dict[str, Tensor], metadata: ModelMetadata) -> None:
    """Give the model the new head that these weights were trained with, if that is all they differ in."""
    own = weights.tensors_of(model)
    if own.keys() != given.keys() or any(given[name].dim() != tensor.dim() for name, tensor in own.items()):
        return
    sizes = {pair for name in own for pair in zip(own[name].shape, given[name].shape, strict=True)}
    changes = [(old, new) for old, new in sizes if old != new]
    shapes = [(2, *metadata.input_shape)] if metadata.input_shape else None
    if len(changes) != 1 or (inputs := working_inputs(model, shapes) or working_inputs(model)) is None:
        return
    with suppress(JitkitError):
        spec = find_scores(model, inputs, metadata.output)
        if spec.num_classes != changes[0][0]:
            return
        # A hidden layer may have changed by the same sizes, and a refusal must leave the head as it is.
        replace_head(trial := copy.deepcopy(model), inputs, spec, changes[0][1], seed=0)
        if all(tensor.shape == given[name].shape for name, tensor in weights.tensors_of(trial).items()):
            replace_head(model, inputs, spec, changes[0][1], seed=0)


def _read(file: Path) -> dict[str, Tensor]:
    try:
        tensors = weights.read_weights(file) if file.is_file() else None
        return detect(file).read_tensors(file) if tensors is None else tensors
    except OSError as error:
        raise JitkitError(f"Cannot read {file}: {error.strerror or error}.") from error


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
