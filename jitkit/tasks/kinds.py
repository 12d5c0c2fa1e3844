"""The tasks."""

from typing import Any

from jitkit.tasks.classification.task import Classification
from jitkit.tasks.custom.task import CustomLoss
from jitkit.tasks.detection.task import Detection
from jitkit.tasks.protocol import Context, Task
from jitkit.tasks.regression.task import Regression
from jitkit.tasks.restoration.task import ImageToImage
from jitkit.tasks.segmentation.task import Segmentation


class _AnyRegression(Regression):
    """Of values, or of images."""

    @classmethod
    def infer(cls, context: Context) -> Any:
        of_images = Segmentation.has_targets(context) or ImageToImage.claims(context)
        return (ImageToImage if of_images else Regression).infer(context)


TASKS: dict[str, type[Task]] = {
    "detection": Detection,
    "segmentation": Segmentation,
    "image-to-image": ImageToImage,
    "classification": Classification,
    "regression": _AnyRegression,
    "custom": CustomLoss,
}
"""By `--task`. With "auto", the first that claims the data is taken."""
