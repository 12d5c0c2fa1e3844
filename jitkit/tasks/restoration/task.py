"""Image to image: denoising, super-resolution, and any other regression of an image."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from jitkit.core.devices import device_of
from jitkit.core.isolation import evaluating
from jitkit.core.results import Evaluation, Metric
from jitkit.core.sections import Comparison, Panels, Section
from jitkit.core.state import find_state, name_of
from jitkit.data.image_pairs import TARGET
from jitkit.data.images import fitted
from jitkit.data.split import Images, Split
from jitkit.modalities.image.geometry import Geometry
from jitkit.modalities.image.layout import MOST_OWN_PIXELS
from jitkit.modalities.image.normalization import PRESETS, Normalization, named_normalization
from jitkit.modalities.image.tiles import UnscaledImages, tiled
from jitkit.modalities.protocol import Preprocessor
from jitkit.tasks.objectives import choose_objective
from jitkit.tasks.pixels import Maps, PixelTask, as_picture, input_size, resized, unasked_map
from jitkit.tasks.protocol import Context, Drawn, Hints, Illustrate
from jitkit.tasks.restoration.metrics import Fidelity
from jitkit.tasks.restoration.scaling import as_pixels, find_scalings, own_pixels, resembles_input
from jitkit_converters.errors import JitkitError

NAME = "image-to-image"


@dataclass(frozen=True)
class Restored(Drawn):
    height: int = 0
    width: int = 0

    def cells(self) -> dict[str, str | float]:
        return {"height": self.height, "width": self.width, **super().cells()}

    def shown(self) -> str:
        return self.output or f"an image of {self.height} x {self.width}; -o FOLDER writes it"


@dataclass(frozen=True)
class ImageToImage(PixelTask):
    """Its outputs and targets are RGB or grey pixels in 0..1."""

    column, layout, of_classes = TARGET, "targets/ beside inputs/", False
    legend = (Metric("psnr", "PSNR", ".2f"), Metric("ssim", "SSIM", ".4f"))

    scaling: Normalization = PRESETS["unit"]
    """Of the model's output."""
    bgr: bool = False
    takes_any_size: bool = False

    @classmethod
    def claims(cls, context: Context) -> bool:
        if context.sources:
            return cls.has_targets(context)
        if context.saved.task == NAME or not (found := unasked_map(context)) or found.num_classes not in (1, 3):
            return context.saved.task == NAME
        if context.options.task != "auto" or found.size[0] > input_size(context)[0]:
            return True
        if found.kind == "logits" and resembles_input(
            context.model, cast(Any, context.preprocessor), found, cast(Split, context.reference)
        ):
            return True
        raise JitkitError(
            f"{name_of(context.model)} returns a map of {found.num_classes} channel(s), which may be a mask or an "
            "image. Say which, with --task segmentation or --task regression."
        )

    @classmethod
    def infer(cls, context: Context) -> Self:
        task, options, model = cls.found_in(context), context.options, context.model
        stored = (context.saved.task_settings or {}) if context.saved.task == NAME else {}
        if context.new_head:
            raise JitkitError("--new-head is for classes. A model that makes images is tuned with the head it has.")
        if task.output.num_classes not in (1, 3):
            raise JitkitError(f"{name_of(model)} returns {task.output.num_classes} channels, which make no image.")
        if options.loss != "auto" and choose_objective(options.loss, torch.zeros(1), task.output).name not in (
            "mse",
            "custom",
        ):
            raise JitkitError(f"--loss {options.loss} is for classes. Images take mse, or in Python any function.")
        task = replace(task, scaling=_recorded_scaling(stored), bgr=stored.get("channel_order") == "bgr")
        if (images := task.images) is None:
            return task
        if images.reading.get("invert"):
            raise JitkitError("--invert would change the targets as well. Leave it out.")
        if options.resize == "auto" and not stored.get("resized") and len(images.layout.sample) == 3:
            sizes = [s.images.sizes(s.rows) for s in context.sources if isinstance(s, Split)]
            images = UnscaledImages.of(
                images, bool(sizes) and bool((torch.cat(sizes) == torch.tensor(task.size)).all())
            )
        task = replace(task, images=images, takes_any_size=task._takes_any_size(model))
        return task if stored else replace(task, bgr=images.channel_order == "bgr")._scaled(context)

    def _scaled(self, context: Context) -> Self:
        assert self.images is not None and isinstance(context.reference, Split)
        found = find_scalings(context.model, self.images, self.output, context.reference)
        reason = "it gives the image back best" if found.sure else "the usual one; the samples do not tell"
        images = self.images.preferring(reason, context.progress, normalization=found.input)
        context.progress.chose("output's scale", found.output, reason)
        doubt = (
            f"The scales of the input ({found.input}) and the output ({found.output}) are a guess, as the model's "
            "output does not settle them. If you know the input's, give --normalize."
        )
        return replace(
            self, scaling=found.output, images=replace(images, doubts=images.doubts + (doubt,) * (not found.sure))
        )

    def _takes_any_size(self, model: nn.Module) -> bool:
        """A U-Net that takes only multiples of its stride goes by tiles."""
        assert self.images is not None
        declared = state.loaded.signature.inputs[0].shape if (state := find_state(model)) else None
        if declared and all(isinstance(side, int) for side in declared[1:]):
            return False
        for size in ((self.size[0] + 1, self.size[1] + 3), (self.size[0] + 2, self.size[1] + 5)):
            try:
                with evaluating(model):
                    made = self.recover(model(self.images.layout.sized(size).noise(1, device_of(model))))
            except Exception:  # Stored code can raise anything.
                return False
            if made.shape[2:] != self._scaled_size(size):
                return False
        return True

    def _scaled_size(self, size: Any) -> tuple[int, int]:
        height, width = (max(round(a * b / c), 1) for a, b, c in zip(size, self.output.size, self.size, strict=True))
        return height, width

    @property
    def hints(self) -> Hints:  # type: ignore[override]
        return Hints(self.batch_size, augment=("flip",))

    def fed(self, context: Context) -> Preprocessor:
        if self.images is None:
            return context.preprocessor
        mean, std = (",".join(f"{255 * value:g}" for value in each) for each in (self.scaling.mean, self.scaling.std))
        added = f", add {mean}" * any(self.scaling.mean)
        return replace(self.images, afterwards=f"For the pixels of the result, multiply by {std}{added}, and clip.")

    def config(self) -> dict[str, Any]:
        settings = {"output_scale": asdict(self.scaling), "channel_order": "bgr" if self.bgr else "rgb"}
        resizes = self.images is not None and not isinstance(self.images, UnscaledImages)
        return super().config() | {"task": NAME, "task_settings": settings | {"resized": resizes}}

    def choices(self) -> dict[str, Any]:
        return super().choices() | {"--loss": "custom" if self.function else "mse"}

    def forward(self, model: Callable[..., Any], *inputs: Any) -> Any:
        """A batch, or from a list of images a list."""
        if not isinstance(self.images, UnscaledImages) or not isinstance(inputs[0], list):
            return self.recover(model(*inputs))
        last = self.images.layout.channels_last

        def run(x: Tensor) -> Tensor:
            return self.recover(model((x.movedim(1, -1) if last else x).contiguous()))

        def made(x: Tensor) -> Tensor:
            whole = self.takes_any_size and min(x.shape[2:]) >= 32 and x.shape[2:].numel() <= MOST_OWN_PIXELS
            return run(x) if whole else tiled(run, x, self.size, self.output.size[0] / self.size[0])

        return [made(x.movedim(-1, 1) if last else x)[0] for x in inputs[0]]

    def in_session(self, session: Callable[..., Any], *inputs: Any) -> Any:
        return self.forward(session, *inputs)

    def recover(self, returned: Any) -> Tensor:
        return self._as_pixels(self.output.scores(returned))

    def _as_pixels(self, values: Tensor) -> Tensor:
        pixels = as_pixels(values.movedim(-1, 1), self.scaling)
        return pixels.flip(1) if self.bgr else pixels

    def aligned(self, split: Split, model: nn.Module) -> Split:
        if not isinstance(self.images, UnscaledImages):
            return split
        own, wanted = split.images.sizes(split.rows), cast(Images, split.columns[TARGET]).sizes(split.rows)
        scale = self.output.size[0] / self.size[0]
        for position in ((own * scale - wanted).abs() > math.ceil(scale)).any(1).nonzero()[:1, 0].tolist():
            a, b, made = (
                "{} x {}".format(*x)
                for x in (own[position], wanted[position], self._scaled_size(own[position].tolist()))
            )
            raise JitkitError(
                f"{split.locate(position)} is {a}, of which {name_of(model)} makes {made}, but its target is {b}. Give "
                f"targets of {scale:g} times the input's size, or have both resized with --resize squash."
            )
        return split

    def targets(self, split: Split, positions: Tensor) -> list[Tensor]:
        return own_pixels(cast(Images, split.columns[TARGET]), split.rows[positions], self.output.num_classes)

    def checked(self, targets: Any) -> Tensor:
        are_maps = isinstance(targets, Tensor) and targets.is_floating_point() and targets.dim() in (3, 4)
        if are_maps and (values := self.output.arranged(targets)).shape[-1] == self.output.num_classes:
            return self._as_pixels(values)
        raise JitkitError("A batch's targets must be images of floats, laid out and scaled as the model's output is.")

    def encode(self, targets: Any, geometry: Geometry) -> Maps:
        if isinstance(targets, Tensor):
            return Maps(targets, targets)
        if isinstance(self.images, UnscaledImages) and not geometry.moves and geometry.corners is None:
            return Maps(torch.empty(len(targets), 0), targets)
        carried = geometry.maps_to_input(targets, self.output.size)
        return Maps(carried, targets, geometry, geometry.covered(self.output.size))

    def loss(self, outputs: Any, targets: Maps) -> Tensor:
        distance = self.function or F.mse_loss
        if targets.covered is not None:
            return distance(outputs.where(targets.covered, targets.carried), targets.carried).mean()
        pairs = zip(outputs, targets.own, strict=True)
        return torch.stack([distance(resized(x[None], y.shape[1:]), y[None].to(x)).mean() for x, y in pairs]).mean()

    def restored(self, outputs: Any, geometry: Geometry | None, index: int, size: Any = None) -> Tensor:
        """One output over its image."""
        if geometry is None or isinstance(self.images, UnscaledImages):
            return outputs[index] if size is None else resized(outputs[index][None], size)[0]
        size = size or self._scaled_size(geometry.sizes[index].tolist())
        return geometry.map_to_image(outputs[index], index, size)

    def metric(self) -> Fidelity:
        return Fidelity(self, self.restored)

    def decode(self, outputs: Any, geometry: Geometry | None) -> list[Restored]:
        shapes = [self.restored(outputs, geometry, index).shape for index in range(len(outputs))]
        return [Restored(height=height, width=width) for _, height, width in shapes]

    def picture(self, prediction: Any, image: Image.Image, outputs: Any, geometry: Any, index: int) -> Image.Image:
        """A model of brightness alone leaves a colour image its colours."""
        pixels = self.restored(outputs, geometry, index)
        if len(pixels) == 1 and image.mode == "RGB" and self.images and self.images.layout.image[0] == 1:
            large = image.resize((pixels.shape[2], pixels.shape[1]), Image.Resampling.BICUBIC)
            colours = torch.tensor(np.asarray(large)).permute(2, 0, 1).to(pixels) / 255
            pixels = colours + pixels.clamp(0, 1) - fitted(colours[None], (1, large.height, large.width), "")[0]
        return as_picture(pixels)

    def headroom(self, result: Evaluation) -> float:
        unexplained = result.details[1]
        return 0.1 * math.sqrt(min(unexplained, 1.0)) if unexplained >= 0 else super().headroom(result)

    def at_chance(self, result: Evaluation) -> bool:
        return result.details is not None and result.details[1] > 0.98

    def sections(self, result: Evaluation, before: Evaluation | None, illustrate: Illustrate | None) -> list[Section]:
        if illustrate is None:
            return []
        rows = []
        for psnr, position, (truth, made, box) in result.details[0]:
            figure = illustrate(
                position, f"PSNR {psnr:.2f} dB" + ", the part with the most error" * (box != (0, 0, 1, 1))
            )
            image = cast(Image.Image, figure.content)
            part: Any = tuple(share * side for share, side in zip(box, image.size * 2, strict=True))
            grey = self.images is not None and self.images.layout.image[0] == 1
            seen = (image.convert("L") if grey else image).resize(truth.size, Image.Resampling.NEAREST, part)
            rows.append(Panels({"Input": seen, "Truth": truth, "Prediction": made}, figure.caption, figure.source))
        return [Comparison("Worst images", rows)]


def _recorded_scaling(settings: dict[str, Any]) -> Normalization:
    try:
        stored = settings.get("output_scale") or asdict(PRESETS["unit"])
        return named_normalization(*([float(value) for value in stored[name]] for name in ("mean", "std")))
    except (TypeError, ValueError, KeyError) as error:
        raise JitkitError(f"jitkit's record in the model is damaged: {error!r}") from error
