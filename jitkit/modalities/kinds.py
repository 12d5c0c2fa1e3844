"""The kinds of input."""

from jitkit.modalities.batches.preprocessor import PassThrough
from jitkit.modalities.image.preprocessor import ImagePreprocessor
from jitkit.modalities.protocol import Preprocessor

INPUT_KINDS: dict[str, type[Preprocessor]] = {
    "batches": PassThrough,
    "image": ImagePreprocessor,
}
"""By `--input-kind`. With "auto", the first that claims the data is taken."""
