"""The user's own loss, on targets that jitkit cannot read. The loss is the only measure."""

from typing import Any

from jitkit.core.results import Prediction
from jitkit.tasks.protocol import Context, MetricAccumulator
from jitkit.tasks.scores import ScoreTask
from jitkit_converters.errors import JitkitError


class CustomLoss(ScoreTask):
    @classmethod
    def claims(cls, context: Context) -> bool:
        return callable(context.options.loss)

    def metric(self) -> MetricAccumulator:
        return MetricAccumulator(self)

    def decode(self, outputs: Any, geometry: Any) -> list[Prediction]:
        raise JitkitError("Only your own loss knows what these outputs mean. Call the model, or name another task.")
