"""torchvision's scripted detectors, which bring their own losses: `forward(images, targets)` gives those and boxes."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from jitkit.core.devices import forked_random, seed_devices
from jitkit.core.state import name_of
from jitkit.data.boxes import CROWD, LABEL
from jitkit.modalities.image.resize import Resize
from jitkit.tasks.detection.detectors import Detector, Forward, Selected, in_mode, without_norms
from jitkit.tasks.detection.layouts import BoxLayout, Decoder
from jitkit_converters.errors import JitkitError

NAME = "torchvision"
EXPECTS = "a scripted Faster R-CNN, RetinaNet, FCOS or SSD, with forward(images, targets)"
_LAST_LAYER = r"\.(cls_score|cls_logits|bbox_pred|bbox_reg|bbox_ctrness|module_list\.\d+(\.1)?)\.(weight|bias)"
_COUNTS = ("num_classes", "num_columns")


@dataclass(frozen=True, eq=False)
class Torchvision(Detector):
    module: Any = None
    training: bool = False
    takes_targets = True

    @classmethod
    def of(cls, model: Any) -> Self | None:
        if not hasattr(model, "transform"):
            return None
        if (predictor := getattr(getattr(model, "roi_heads", None), "box_predictor", None)) is not None:
            width = len(predictor.cls_score.weight)
        elif not (width := next((getattr(part, name) for part, name in _counters(model)), 0)):
            return None
        return cls(Decoder(NAME, 0, 0, background=0), width, module=model)

    @property
    def layout(self) -> BoxLayout:
        return BoxLayout("torchvision's detectors", EXPECTS, resize=Resize("letterbox", centered=False))

    def settings(self) -> dict[str, Any]:
        return {"layout": NAME}

    def forward(self, model: Forward, images: Tensor, truth: Tensor | None = None) -> Selected:
        if self.training:
            return Selected([], loss=self._loss(model, images, truth))
        found = [
            torch.cat([each["boxes"], each["labels"][:, None], each["scores"][:, None]], 1).float().cpu()
            for each in _part(model, list, list(images))
        ]
        if truth is None or self._has_other_heads:
            return Selected(found)
        with in_mode(without_norms(self.module), True), forked_random(images.device):
            seed_devices(0, images.device)  # The losses sample among the proposals.
            return Selected(found, loss=self._loss(model, images, truth))

    def for_training(self, model: nn.Module, images: Tensor) -> Self:
        if self._has_other_heads:
            raise JitkitError(f"{name_of(model)} also learns masks or keypoints, which boxes alone cannot train.")
        return replace(self, module=model, training=True)

    def last_layers(self) -> set[str]:
        names = [name for name, _ in self.module.named_parameters() if name.startswith(("head.", "roi_heads."))]
        return {name for name in names if re.search(f"{_LAST_LAYER}$", name)}

    def class_rows(self) -> Iterator[tuple[str, Tensor]]:
        """The class of each row, in each tensor that has rows for the classes."""
        for name in sorted(self.last_layers()):
            rows = torch.arange(len(self.module.get_parameter(name)))
            if "bbox_pred" in name:
                yield name, rows // 4
            elif "cls_score" in name or "classification_head" in name:
                yield name, rows % self.width

    def set_width(self, width: int) -> None:
        for part, name in list(_counters(self.module)):
            setattr(part, name, width)

    @property
    def _has_other_heads(self) -> bool:
        heads = getattr(self.module, "roi_heads", None)
        return any(getattr(heads, name, None) is not None for name in ("mask_head", "keypoint_head"))

    def _loss(self, model: Forward, images: Tensor, truth: Tensor | None) -> Tensor:
        if truth is None:  # A run that only looks into the model.
            truth = images.new_tensor([0, 0, images.shape[3] / 2, images.shape[2] / 2, 1, 0]).expand(len(images), 1, 6)
        kept = [rows[(rows[:, LABEL] >= 0) & (rows[:, CROWD] == 0)] for rows in truth]
        targets = [{"boxes": rows[:, :4], "labels": rows[:, LABEL].long()} for rows in kept]
        return torch.stack(list(_part(model, dict, list(images), targets).values())).sum()

    def __str__(self) -> str:
        return f"{NAME} (its own losses and NMS)"


def _counters(model: Any) -> Iterator[tuple[nn.Module, str]]:
    part = getattr(getattr(model, "head", None), "classification_head", None)
    return ((part, name) for name in _COUNTS if type(getattr(part, name, None)) is int)  # type: ignore[misc]


def _part(model: Forward, kind: type, *inputs: Any) -> Any:
    """Scripted code returns losses and detections together, and Python code the one that its mode asks for."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* always returns a .Losses, Detections. tuple")
        returned = model(*inputs)
    return returned if isinstance(returned, kind) else next(each for each in returned if isinstance(each, kind))
