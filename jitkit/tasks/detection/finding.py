"""Which kind of detector a model is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core.isolation import evaluating
from jitkit.core.progress import Silent
from jitkit.core.state import name_of
from jitkit.modalities.configuration import documents_of
from jitkit.probing.running import tensors_in
from jitkit.probing.selection import Selections
from jitkit.tasks.detection import torchvision
from jitkit.tasks.detection.detectors import Detector, run_damped
from jitkit.tasks.detection.layouts import LAYOUTS, SYNONYMS, Decoder, decoders_for
from jitkit.tasks.detection.nms_inside import find_inside
from jitkit_converters.errors import JitkitError

_OTHER_TASKS = ("segment", "pose", "obb")


def find_detector(
    model: nn.Module, image: Tensor, channels_last: bool, settings: Mapping[str, Any], class_counts: set[int]
) -> Detector:
    """`image` is a batch of one. `settings` are those of the record, or just the layout that the user named."""
    layout = SYNONYMS.get(str(settings.get("layout")), settings.get("layout"))
    if layout not in (None, torchvision.NAME, *LAYOUTS):
        raise JitkitError(f"There is no box layout called {layout}. Use {', '.join([*LAYOUTS, torchvision.NAME])}.")
    if layout in (None, torchvision.NAME) and (scripted := torchvision.Torchvision.of(model)):
        return scripted
    for source, document in documents_of(model, Silent()) if layout is None else ():
        if "stride" in document and document.get("task") in _OTHER_TASKS:
            raise JitkitError(f"By {source}, {name_of(model)} is for the task {document['task']}, not for plain boxes.")
    plain = Detector(Decoder("", 0, 0), 0, channels_last)
    with evaluating(model), Selections() as selections:
        tensors = tensors_in(model(image))
    size = plain.size_of(image)
    if "coding" in settings:
        return _recorded(model, plain, settings, tensors, image)
    if selections.names and (inside := find_inside(model, image, plain, layout, class_counts)):
        return inside
    # What a model has picked itself may look like candidates, so there it takes more than their shapes.
    forced = None if selections.names else layout
    decoders = decoders_for(tensors, lambda: tensors_in(run_damped(model, image)), size, forced, class_counts)
    if decoder := next((each for each in decoders if layout in (None, each.layout)), None):
        return replace(plain, decoder=decoder, width=decoder.class_columns(tensors).shape[2])
    raise _unknown(model, tensors, layout, bool(selections.names))


def _recorded(
    model: nn.Module, plain: Detector, settings: Mapping[str, Any], tensors: list[Tensor], image: Tensor
) -> Detector:
    try:
        decoder = Decoder(**{**settings, "transposed": tuple(settings["transposed"])})
        str(decoder)
        with torch.no_grad():
            return replace(plain, decoder=decoder, width=decoder(tensors, plain.size_of(image)).shape[2] - 4)
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        raise JitkitError(
            f"jitkit's record in {name_of(model)} does not fit its outputs at this size ({error}). Give --box-layout."
        ) from error


def _unknown(model: nn.Module, tensors: list[Tensor], layout: str | None, selects: bool) -> JitkitError:
    expected = {name: each.expects for name, each in LAYOUTS.items()} | {torchvision.NAME: torchvision.EXPECTS}
    tried = "".join(f"\n  {name}: {text}" for name, text in expected.items() if layout in (None, name))
    shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
    inside = ", nor does what goes into its own choice of boxes" if selects else ""
    advice = "" if layout else "If its shapes are those of a layout, name that with --box-layout. "
    return JitkitError(
        f"The box layout of {name_of(model)} is not {layout or 'known'}: its outputs ({shapes}) do not fit{inside}. "
        f"Tried, with scores in 0..1 and boxes that cover the image:{tried}\n{advice}A file that leaves anchors or "
        "priors to its application cannot be decoded: in Python, give jitkit.fit a DataLoader and your own loss."
    )
