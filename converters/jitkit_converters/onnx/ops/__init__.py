"""The operators by family. Importing this package fills the registry.

The docstring of an operator, or of its check, is its entry under "Limits" in docs/onnx-operators.md.
"""

from jitkit_converters.onnx.ops import (  # noqa: F401
    activations,
    arithmetic,
    casts,
    convolution,
    creation,
    indexing,
    linear,
    normalization,
    pooling,
    reductions,
    shapes,
)
