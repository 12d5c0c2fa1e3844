"""The operators by family. Importing this package fills the registry.

The docstring of an operator, or of its check, is its entry under "Limits" in docs/onnx-operators.md.
"""

from jitkit_converters.onnx.ops import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    casts,
    convolution,
    creation,
    features,
    indexing,
    linear,
    microsoft,
    microsoft_attention,
    microsoft_quantization,
    ml,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    resize,
    retired,
    sequences,
    shapes,
    vision,
)
