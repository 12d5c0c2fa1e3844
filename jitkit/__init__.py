"""Load, fine-tune, evaluate and convert TorchScript and ONNX models without their source."""

import importlib
from typing import TYPE_CHECKING, Any

from jitkit_converters.errors import JitkitError as JitkitError
from jitkit_converters.errors import UnsupportedError as UnsupportedError

if TYPE_CHECKING:
    from jitkit.data.reading import from_arrays as from_arrays
    from jitkit.data.reading import load_data as load_data
    from jitkit.data.reading import load_images as load_images
    from jitkit.data.split import Data as Data
    from jitkit.data.split import Split as Split
    from jitkit.model import Model as Model
    from jitkit.model import load as load
    from jitkit.saving import Saved as Saved
    from jitkit_converters.hub import Finding as Finding

__version__ = "0.1.0"

# Names are imported on first use, so that the command line starts without torch. Type checkers read the list above.
_EXPORTS = {
    "Data": "jitkit.data.split",
    "Finding": "jitkit_converters.hub",
    "Model": "jitkit.model",
    "Saved": "jitkit.saving",
    "Split": "jitkit.data.split",
    "from_arrays": "jitkit.data.reading",
    "load": "jitkit.model",
    "load_data": "jitkit.data.reading",
    "load_images": "jitkit.data.reading",
}
if not TYPE_CHECKING:
    __all__ = ["JitkitError", "UnsupportedError", *_EXPORTS]


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'jitkit' has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
