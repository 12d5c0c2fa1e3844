"""Load, fine-tune, evaluate and convert TorchScript and ONNX models without their source."""

import importlib
from typing import TYPE_CHECKING, Any

from jitkit_converters.errors import JitkitError as JitkitError
from jitkit_converters.errors import UnsupportedError as UnsupportedError

if TYPE_CHECKING:
    from jitkit.builder.building import new as new
    from jitkit.checks.doctor.gradients import GradientCheck as GradientCheck
    from jitkit.checks.doctor.gradients import check_gradients as check_gradients
    from jitkit.checks.values import intermediates as intermediates
    from jitkit.core.progress import Progress as Progress
    from jitkit.core.results import Epoch as Epoch
    from jitkit.core.results import Evaluation as Evaluation
    from jitkit.core.results import Prediction as Prediction
    from jitkit.data.reading import from_arrays as from_arrays
    from jitkit.data.reading import load_data as load_data
    from jitkit.data.reading import load_images as load_images
    from jitkit.data.split import Data as Data
    from jitkit.data.split import Split as Split
    from jitkit.inference.bench import bench as bench
    from jitkit.inference.evaluation import evaluate as evaluate
    from jitkit.inference.prediction import predict as predict
    from jitkit.inference.prediction import preprocess as preprocess
    from jitkit.model import Model as Model
    from jitkit.model import load as load
    from jitkit.saving import Saved as Saved
    from jitkit.saving.weights import load_weights as load_weights
    from jitkit.shipping.saving import save as save
    from jitkit.training.fit import fit as fit
    from jitkit.training.history import DivergedError as DivergedError
    from jitkit.training.history import History as History
    from jitkit_converters.protocol import Finding as Finding

__version__ = "0.1.0"

# Names are imported on first use, so that the command line starts without torch. Type checkers read the list above.
_EXPORTS = {
    "Data": "jitkit.data.split",
    "DivergedError": "jitkit.training.history",
    "Epoch": "jitkit.core.results",
    "Evaluation": "jitkit.core.results",
    "Finding": "jitkit_converters.protocol",
    "History": "jitkit.training.history",
    "GradientCheck": "jitkit.checks.doctor.gradients",
    "Model": "jitkit.model",
    "Prediction": "jitkit.core.results",
    "Progress": "jitkit.core.progress",
    "Saved": "jitkit.saving",
    "Split": "jitkit.data.split",
    "bench": "jitkit.inference.bench",
    "check_gradients": "jitkit.checks.doctor.gradients",
    "evaluate": "jitkit.inference.evaluation",
    "fit": "jitkit.training.fit",
    "from_arrays": "jitkit.data.reading",
    "intermediates": "jitkit.checks.values",
    "load": "jitkit.model",
    "load_data": "jitkit.data.reading",
    "load_images": "jitkit.data.reading",
    "new": "jitkit.builder.building",
    "load_weights": "jitkit.saving.weights",
    "save": "jitkit.shipping.saving",
    "predict": "jitkit.inference.prediction",
    "preprocess": "jitkit.inference.prediction",
}
if not TYPE_CHECKING:
    __all__ = ["JitkitError", "UnsupportedError", *_EXPORTS]


def __getattr__(name: str) -> Any:
    if name == "jit":
        return importlib.import_module("jitkit.jit")
    if name not in _EXPORTS:
        raise AttributeError(f"module 'jitkit' has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
