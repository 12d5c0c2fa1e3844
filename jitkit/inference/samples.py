"""Data for a job that can do without labels."""

import os
from typing import Any

from jitkit.core.progress import Progress
from jitkit.data.reading import load_data
from jitkit.data.sources import unlabelled
from jitkit.data.split import Data, Split
from jitkit_converters.errors import JitkitError


def read_samples(path: str | os.PathLike[str], progress: Progress, **settings: Any) -> Data | Split:
    """A data set, or else samples without labels."""
    try:
        return load_data(path, **settings)
    except JitkitError as refusal:
        try:
            samples = unlabelled(path, **settings)
        except JitkitError:
            raise refusal from None
        progress.warn(f"Using the {len(samples):,} samples of {path} without labels, because: {refusal}")
        return samples
