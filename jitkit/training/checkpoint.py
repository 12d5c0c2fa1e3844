"""A run's state on disk: one safetensors file, replaced atomically. docs/stability.md describes the format."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from jitkit.core.atomic import check_writable, staged
from jitkit.core.results import Epoch
from jitkit.tasks.batches import digest_of
from jitkit_converters.errors import JitkitError

VERSION = 2
FILE_NAME = "checkpoint.safetensors"


@dataclass
class Position:
    """How far a run has come. All random numbers follow from the seed and the step, so this is their state too."""

    epochs: list[Epoch] = field(default_factory=list)
    step: int = 0
    """Optimizer steps that are done in the epoch after `epochs`."""
    loss_sum: float = 0.0
    weight_sum: float = 0.0
    seconds: float = 0.0
    best_epoch: int = 0
    finished: bool = False


@dataclass(frozen=True)
class Checkpoint:
    identity: dict[str, Any]
    """The model, data and recipe, which a resumed run must share."""
    choices: dict[str, Any]
    """How the run was computed. With others, a resumed run is as good, but its last bits differ."""
    position: Position
    tensors: dict[str, dict[str, Tensor]]
    """By group: "weights", "best" and "optimizer"."""
    values: dict[str, Any]
    """State that is no tensor."""


def prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JitkitError(f"Cannot make the checkpoint folder {folder}: {error.strerror}.") from error
    check_writable(folder / FILE_NAME)


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    tensors = {
        f"{group}/{name}": tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for group, members in checkpoint.tensors.items()
        for name, tensor in members.items()
    }
    header = {
        "version": VERSION,
        "identity": checkpoint.identity,
        "choices": checkpoint.choices,
        "position": asdict(checkpoint.position),
        "values": checkpoint.values,
        "digest": digest(tensors),
    }
    with staged(folder / FILE_NAME) as file:
        try:
            save_file(tensors, file, {"jitkit": json.dumps(header)})
        except SafetensorError as error:
            raise OSError(str(error)) from error


def read_checkpoint(folder: Path) -> Checkpoint | None:
    path = folder / FILE_NAME
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["jitkit"])
            if header["version"] not in (1, VERSION):
                raise JitkitError(
                    f"{path} has version {header['version']}; this jitkit reads up to {VERSION}. Upgrade it."
                )
            flat = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
        if digest(flat) != header["digest"]:
            raise ValueError("its checksum does not match")
        tensors: dict[str, dict[str, Tensor]] = {"weights": {}, "best": {}, "optimizer": {}}
        for key, tensor in flat.items():
            group, _, name = key.partition("/")
            tensors[group][name] = tensor
        position = Position(**header["position"] | {"epochs": [Epoch(**e) for e in header["position"]["epochs"]]})
        return Checkpoint(dict(header["identity"]), dict(header["choices"]), position, tensors, header["values"])
    except (SafetensorError, OSError, ValueError, TypeError, KeyError) as error:
        raise JitkitError(f"{path} is damaged or no checkpoint ({error}). Remove it to start again.") from error


def differences(stored: Mapping[str, Any], present: Mapping[str, Any]) -> list[str]:
    """Settings that the stored run did not have yet are passed over, so that older checkpoints still resume."""
    now = json.loads(json.dumps(present))
    return [f"{name} was {was} and is now {now.get(name)}" for name, was in stored.items() if was != now.get(name)]


def digest(tensors: Mapping[str, Tensor]) -> str:
    described = (
        (f"{name}{list(tensors[name].shape)}".encode(errors="replace"), tensors[name]) for name in sorted(tensors)
    )
    return digest_of(described)
