"""Images as a model takes them: resized, scaled, and laid out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from jitkit.core.devices import device_of
from jitkit.core.metadata import ModelMetadata
from jitkit.core.progress import Progress
from jitkit.core.state import metadata_of
from jitkit.data.settings import recorded_reading
from jitkit.data.sources import Source
from jitkit.data.split import Split
from jitkit.modalities.configuration import model_behind
from jitkit.modalities.image import embedding
from jitkit.modalities.image.augment import AUGMENTATIONS, are_photos, augment
from jitkit.modalities.image.geometry import Geometry
from jitkit.modalities.image.layout import Layout, choose_layout, layout_for
from jitkit.modalities.image.loading import ImageLoader
from jitkit.modalities.image.normalization import PRESETS, Normalization
from jitkit.modalities.image.presets import Sample, guess_normalization, near_chance_warning
from jitkit.modalities.image.resize import Resize
from jitkit.modalities.image.statements import Statement, statements_on
from jitkit.modalities.options import PreprocessOptions
from jitkit.modalities.protocol import Draws, Inputs, Judge, Prepared, Preprocessor
from jitkit.probing.inputs import input_specs
from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import ImageSteps

_TITLES = {"normalization": "normalisation", "resize": "resize rule", "channel_order": "channel order"}
Raw = tuple[Tensor, float, Tensor]


@dataclass(frozen=True)
class ImagePreprocessor(Preprocessor):
    layout: Layout
    normalization: Normalization
    """In the order of the model's channels."""
    resize: Resize = field(default_factory=Resize)
    channel_order: str = "rgb"
    undecided: frozenset[str] = frozenset()
    """Those of the three fields above that nobody has stated."""
    asked_rule: str | None = None
    """The user's resize rule. Its fraction or fill is taken from whoever states the same rule."""
    reading: Mapping[str, Any] = field(default_factory=dict)
    """How the stored pixels are read: `pixel_max`, `invert` and `transpose`, where they were given."""
    doubts: tuple[str, ...] = ()
    afterwards: str = ""
    """A sentence on how to read the output, for `instructions`."""
    augment: Sequence[str] = ()
    loader: ImageLoader = field(default_factory=lambda: ImageLoader({}), compare=False)

    def __post_init__(self) -> None:
        channels, counts = self.layout.image[0], {len(self.normalization.mean), len(self.normalization.std)}
        if not counts <= {1, channels} and (self.normalization.name, channels) != ("imagenet", 1):
            raise JitkitError(f"The model takes {channels} channel(s), but the mean or std has {max(counts)} numbers.")
        if not self.layout.dtype.is_floating_point and self.normalization.name != "raw":
            raise JitkitError(f"The model takes pixels as integers ({self.layout.dtype}). Use --normalize raw.")

    @classmethod
    def claims(cls, model: nn.Module, source: Source, options: PreprocessOptions) -> bool:
        return isinstance(source, Split) and "image" in source.columns

    @classmethod
    def infer(
        cls, model: nn.Module, source: Split, options: PreprocessOptions, saved: ModelMetadata, progress: Progress
    ) -> Self:
        inner = model if saved.normalization else model_behind(model)
        saved = saved if inner is model else metadata_of(inner)
        loader = ImageLoader(recorded_reading(saved))
        images = loader.column(source.images)
        for name, value in images.reading().items():
            if value == recorded_reading(saved).get(name):
                progress.chose(name.replace("_", " "), "yes" if value is True else f"{value:g}", "the file's record")
        statements, shapes = statements_on(inner, options, saved, progress)
        if shapes is None and inner is not model:
            shapes = [spec.shape for spec in input_specs(inner)[:1] if spec.shape]
        sizes = [(each.size, each.source) for each in statements if each.size]
        layout = choose_layout(model, images, shapes, sizes, progress)
        made = cls(layout, PRESETS["raw"], undecided=frozenset(_TITLES), reading=images.reading(), loader=loader)
        if options.resize != "auto":
            made = replace(made, resize=Resize(options.resize), asked_rule=options.resize)
        for statement in statements:
            made = made._taking(statement, progress)
        return made

    def preferring(
        self,
        reason: str,
        progress: Progress,
        *,
        normalization: Normalization | None = None,
        resize: Resize | None = None,
        channel_order: str | None = None,
    ) -> Self:
        """With these, where the user, the record and the configuration are silent. Call it before `calibrated`."""
        return self._taking(Statement(reason, normalization, resize, channel_order), progress)

    def _taking(self, statement: Statement, progress: Progress) -> Self:
        if contradiction := statement.contradiction(self.layout):
            progress.warn(f"Passed over {statement.source}: {contradiction}.")
            return self
        taken = {name: value for name in _TITLES if name in self.undecided and (value := getattr(statement, name))}
        if statement.resize and self.asked_rule not in (None, statement.resize.rule):
            taken.pop("resize", None)
        if not self.layout.dtype.is_floating_point and not statement.binding:
            taken.pop("normalization", None)  # Such a model scales its pixels itself.
        for name, value in taken.items():
            if statement.source and value not in (Resize(), "rgb"):
                progress.chose(_TITLES[name], value, statement.source)
        doubts = statement.doubts(self.layout) if taken else ()
        return replace(self, **taken, undecided=self.undecided - taken.keys(), doubts=(*self.doubts, *doubts))

    def load(self, split: Split, positions: Tensor) -> Raw:
        return self.loader.load(split.images, split.rows[positions], self.layout.image, self.resize)

    def __call__(self, raw: Raw, draws: Draws | None = None) -> Prepared:
        pixels, pixel_max, sizes = raw
        return self.prepared(pixels, Geometry(sizes, self.layout.image[1:], self.resize), pixel_max, draws)

    def windows(self, split: Split, positions: Tensor) -> tuple[Tensor, float, Geometry]:
        """As one batch at the layout's size, whatever `load` gives."""
        pixels, pixel_max, sizes = self.load(split, positions)
        return pixels, pixel_max, Geometry(sizes, self.layout.image[1:], self.resize)

    def prepared(self, pixels: Tensor, geometry: Geometry, pixel_max: float, draws: Draws | None) -> Prepared:
        if draws is not None and self.augment:
            pixels, geometry = augment(pixels, geometry, self.augment, draws, pixel_max)
        return Prepared((self.layout.arranged(self.ordered(pixels), pixel_max, self.normalization),), geometry)

    def geometry(self, split: Split, positions: Tensor, device: torch.device) -> Geometry:
        sizes = self.loader.column(split.images).sizes(split.rows[positions])
        return Geometry(sizes.to(device), self.layout.image[1:], self.resize)

    def ordered(self, pixels: Tensor) -> Tensor:
        return pixels.flip(1) if self.channel_order == "bgr" and pixels.shape[1] == 3 else pixels

    def config(self) -> dict[str, Any]:
        settings = dict(self.reading)
        if self.resize != Resize():
            settings["resize"] = asdict(self.resize)
        if self.channel_order != "rgb":
            settings["channel_order"] = self.channel_order
        more = {"input_kind": "image", "input_settings": settings} if settings else {}
        return {"normalization": asdict(self.normalization), "input_shape": self.layout.sample, **more}

    def choices(self) -> dict[str, Any]:
        return {
            "--normalize": str(self.normalization),
            "--input-shape": self.layout.sample,
            "--resize": str(self.resize),
            **({"--channel-order": self.channel_order} if self.layout.image[0] == 3 else {}),
            **{f"--{name.replace('_', '-')}": value for name, value in self.reading.items()},
        }

    def guesses(self) -> list[str]:
        return [*self.doubts, *([self.layout.doubt] if self.layout.doubt else [])]

    def instructions(self) -> str:
        layout, white = self.layout, self.reading.get("pixel_max")
        colours = {1: "grey", 3: self.channel_order.upper()}.get(layout.image[0], f"{layout.image[0]} channels")
        steps = [
            f"Read each image as {colours}, in 0..255" + (f" (stored values times 255 / {white:g})" if white else ""),
            *(["swap its rows and columns"] if self.reading.get("transpose") else []),
            *(["invert it (255 - x)"] if self.reading.get("invert") else []),
            self.placing(),
            self.normalization.described(layout.image[0]),
            layout.described(),
        ]
        return f"{'; '.join(steps)}. {self.afterwards}".strip()

    def placing(self) -> str:
        return self.resize.described(self.layout.image[1:])

    def embedded(self) -> tuple[ImageSteps, Preprocessor]:
        return embedding.embedded(self)

    def probe(self, source: Split, device: torch.device) -> Inputs:
        return (self.layout.noise(3, device),)

    def preview(self, split: Split, position: int) -> Image.Image:
        images, row = self.loader.column(split.images), split.rows[position : position + 1]
        height, width = images.sizes(row)[0].tolist()
        pixels = images.take(row, (images.shape[0], height, width))[0].float() * (255 / images.pixel_max)
        pixels = pixels.clamp(0, 255).byte()
        return Image.fromarray((pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels[0]).contiguous().numpy())

    def groups(self, model: nn.Module, split: Split, progress: Progress) -> Iterator[tuple[Self, Tensor]]:
        images = self.loader.column(split.images)
        sizes, owners = images.sizes(split.rows).unique(dim=0, return_inverse=True)
        if not self.layout.free or len(sizes) == 1:
            yield from super().groups(model, split, progress)
            return
        progress.chose("input shape", "each image's own", "where the model takes it; the images differ")
        alike: dict[Layout, list[int]] = {}
        for number, (height, width) in enumerate(sizes.tolist()):
            alike.setdefault(layout_for(model, self.layout, (height, width)), []).append(number)
        for layout, numbers in alike.items():
            yield replace(self, layout=layout), torch.isin(owners, torch.tensor(numbers)).nonzero()[:, 0]

    def calibrated(self, model: nn.Module, split: Split, judge: Callable[[], Judge | None], progress: Progress) -> Self:
        if "normalization" not in self.undecided:
            return self
        normalization, reason, sure = guess_normalization(model, self._sample(model, split), judge())
        progress.chose("normalisation", normalization, reason)
        doubt = (
            f"The normalisation ({normalization}) is a guess: the model's file does not state it. If you know how the "
            "model was trained, give --normalize, or --mean and --std."
        )
        doubts = self.doubts if sure else (*self.doubts, doubt)
        return replace(self, normalization=normalization, undecided=self.undecided - {"normalization"}, doubts=doubts)

    def explain_chance(self, model: nn.Module, split: Split, judge: Judge) -> str | None:
        return near_chance_warning(self._sample(model, split), self.normalization, judge)

    def _sample(self, model: nn.Module, split: Split) -> Sample:
        positions = Sample.positions_in(split, self.layout)
        pixels, pixel_max, _ = self.windows(split, positions)
        return Sample(self.layout, positions, self.ordered(pixels).to(device_of(model)), pixel_max)

    def usual_augmentations(self, split: Split) -> tuple[str, ...]:
        pixels, white, geometry = self.windows(split, Sample.positions_in(split, self.layout)[:32])
        large = min(*self.layout.image[1:], int(geometry.sizes.amin(1).median())) >= 32
        return ("crop", "flip") if large and are_photos(pixels, white) else ()

    def augmented(self, names: Sequence[str]) -> Self:
        if unknown := [name for name in names if name not in AUGMENTATIONS]:
            raise JitkitError(f"There is no augmentation called {unknown[0]}. Use {', '.join(AUGMENTATIONS)}.")
        return replace(self, augment=tuple(names))
