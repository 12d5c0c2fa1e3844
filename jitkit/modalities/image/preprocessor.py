"""Images as a model takes them: resized, scaled, and laid out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from jitkit.core.metadata import ModelMetadata
from jitkit.core.progress import Progress
from jitkit.data.sources import Source
from jitkit.data.split import Split
from jitkit.modalities.image.augment import AUGMENTATIONS, DRAWS
from jitkit.modalities.image.layout import Layout, choose_layout
from jitkit.modalities.image.normalization import PRESETS, Normalization, asked_normalization
from jitkit.modalities.image.presets import guess_normalization, near_chance_warning
from jitkit.modalities.options import PreprocessOptions
from jitkit.modalities.protocol import Draws, Inputs, Judge, Prepared, Preprocessor
from jitkit_converters.errors import JitkitError


@dataclass(frozen=True)
class ImagePreprocessor(Preprocessor):
    layout: Layout
    normalization: Normalization
    settled: bool = True
    """False until `calibrated` has picked the normalisation."""
    augment: Sequence[str] = ()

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
        layout = choose_layout(model, source.images.shape, options.shapes, progress)
        normalization = asked_normalization(options.normalize, options.mean, options.std)
        if normalization is None and saved.normalization:
            normalization = Normalization(**saved.normalization)
            progress.chose("normalisation", normalization, "the file's record")
        return cls(layout, normalization or PRESETS["raw"], settled=normalization is not None)

    def load(self, split: Split, positions: Tensor) -> tuple[Tensor, float]:
        return split.images.take(split.rows[positions], self.layout.image), split.images.pixel_max

    def __call__(self, raw: tuple[Tensor, float], draws: Draws | None = None) -> Prepared:
        pixels, pixel_max = raw
        if draws is not None and self.augment:
            pixels, numbers = pixels if pixels.dtype == torch.uint8 else pixels.float(), draws(DRAWS)
            for name in self.augment:
                pixels = AUGMENTATIONS[name](pixels, numbers)
        return Prepared((self.layout.arranged(pixels, pixel_max, self.normalization),))

    def config(self) -> dict[str, Any]:
        return {"normalization": asdict(self.normalization), "input_shape": self.layout.sample}

    def choices(self) -> dict[str, Any]:
        return {"--normalize": str(self.normalization), "--input-shape": self.layout.sample}

    def probe(self, source: Split, device: torch.device) -> Inputs:
        return (self.layout.noise(3, device),)

    def preview(self, split: Split, position: int) -> Image.Image:
        pixels = split.images.take(split.rows[position : position + 1])[0].float() * (255 / split.images.pixel_max)
        pixels = pixels.clamp(0, 255).byte()
        return Image.fromarray((pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels[0]).contiguous().numpy())

    def calibrated(self, model: nn.Module, split: Split, judge: Callable[[], Judge | None], progress: Progress) -> Self:
        if self.settled:
            return self
        normalization, reason = guess_normalization(model, self.layout, split, judge())
        progress.chose("normalisation", normalization, reason)
        return replace(self, normalization=normalization, settled=True)

    def explain_chance(self, model: nn.Module, split: Split, judge: Judge) -> str | None:
        return near_chance_warning(model, self.layout, self.normalization, split, judge)

    def augmented(self, names: Sequence[str]) -> Self:
        return replace(self, augment=tuple(names))
