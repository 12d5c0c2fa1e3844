"""The tasks."""

from jitkit.tasks.classification.task import Classification
from jitkit.tasks.custom.task import CustomLoss
from jitkit.tasks.protocol import Task
from jitkit.tasks.regression.task import Regression

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "regression": Regression,
    "custom": CustomLoss,
}
"""By `--task`. With "auto", the first that claims the data is taken."""
