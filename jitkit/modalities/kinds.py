"""The kinds of input."""

from jitkit.modalities.array.preprocessor import ArrayPreprocessor
from jitkit.modalities.batches.preprocessor import PassThrough
from jitkit.modalities.image.preprocessor import ImagePreprocessor
from jitkit.modalities.protocol import Preprocessor
from jitkit.modalities.table.preprocessor import TablePreprocessor
from jitkit.modalities.text.preprocessor import TextPreprocessor

INPUT_KINDS: dict[str, type[Preprocessor]] = {
    "batches": PassThrough,
    "image": ImagePreprocessor,
    "text": TextPreprocessor,
    "table": TablePreprocessor,
    "array": ArrayPreprocessor,
}
"""By `--input-kind`. With "auto", the first that claims the data is taken."""
