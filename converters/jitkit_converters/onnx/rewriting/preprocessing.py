"""A graph that starts from uint8 RGB images of any size."""

from typing import Any

import numpy as np
import onnx_ir as ir

from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.rewriting import editing
from jitkit_converters.protocol import ImageSteps

_ANTIALIAS_OPSET = 18


def with_preprocessing(model: ir.Model, steps: ImageSteps) -> ir.Model:
    model = editing.at_least(model, _ANTIALIAS_OPSET, "Resizing as jitkit does")
    editor, old = _Steps(model), model.graph.inputs[0]
    if old.dtype is None:
        raise JitkitError(f"The model's input {old.name} is no tensor, so no image can be put there.")
    batch = old.shape[0] if old.shape else "batch"
    sides = "image_height", "image_width"
    images = ir.Value(name=old.name, type=ir.TensorType(ir.DataType.UINT8), shape=ir.Shape([batch, *sides, 3]))
    old.name = editor.name("replaced")
    x = editor.op("Cast", images, to=ir.DataType.FLOAT)
    x = editor.op("Transpose", x, perm=[0, 3, 2, 1] if steps.transpose else [0, 3, 1, 2])
    x = editor.op("Sub", editor.floats(255), x) if steps.invert else x
    x = editor.coloured(x if steps.size is None else editor.placed(x, steps), steps)
    if not old.dtype.is_floating_point():
        x = editor.op("Round", x)
    x = editor.op("Transpose", x, perm=[0, 2, 3, 1]) if steps.channels_last else x
    x = x if steps.reshape is None else editor.op("Reshape", x, editor.ints(0, *steps.reshape))
    x = x if old.dtype == ir.DataType.FLOAT else editor.op("Cast", x, to=old.dtype)
    x.type, x.shape = old.type, old.shape
    old.replace_all_uses_with(x)
    model.graph.inputs[0] = images
    return model


class _Steps(editing.Editor):
    def ints(self, *values: int) -> ir.Value:
        return self.constant(values, dtype=np.int64)

    def floats(self, values: Any) -> ir.Value:
        return self.constant(values, dtype=np.float32)

    def placed(self, x: ir.Value, steps: ImageSteps) -> ir.Value:
        assert steps.size is not None and steps.resized is not None
        size, resized, own = self.ints(*steps.size), self.ints(*steps.resized), self.op("Shape", x, start=2)
        if steps.rule == "crop":
            other = self.op("Gather", own, self.ints(1, 0))
            resized = self.op(
                "Max", resized, self.op("Div", self.op("Mul", self.ints(*steps.resized[::-1]), own), other)
            )
        elif steps.rule == "letterbox":
            exact = self.op("Cast", own, to=ir.DataType.DOUBLE)
            scale = self.op("ReduceMin", self.op("Div", self.constant(steps.size, dtype=np.float64), exact))
            rounded = self.op("Cast", self.op("Round", self.op("Mul", exact, scale)), to=ir.DataType.INT64)
            resized = self.op("Max", rounded, self.ints(1))
        sizes = self.op("Concat", self.op("Shape", x, end=2), resized, axis=0)
        cubic = {"mode": "cubic", "cubic_coeff_a": -0.5} if steps.interpolation == "bicubic" else {}
        x = self.op("Resize", x, None, None, sizes, antialias=1, exclude_outside=1, **{"mode": "linear", **cubic})
        x = self.op("Clip", x, self.floats(0), self.floats(255)) if cubic else x
        if steps.rule == "letterbox":
            room, none = self.op("Sub", size, resized), self.ints(0, 0)
            before = self.op("Div", room, self.ints(2)) if steps.centered else none
            pads = self.op("Concat", none, before, none, self.op("Sub", room, before), axis=0)
            return self.op("Pad", x, pads, self.floats(steps.fill))
        if steps.rule == "squash" and steps.resized == steps.size:
            return x
        start = self.op("Div", self.op("Sub", resized, size), self.ints(2))
        return self.op("Slice", x, start, self.op("Add", start, size), self.ints(2, 3))

    def coloured(self, x: ir.Value, steps: ImageSteps) -> ir.Value:
        if steps.grey is not None:
            x = self.op("ReduceSum", self.op("Mul", x, self.floats(np.reshape(steps.grey, (3, 1, 1)))), self.ints(1))
        elif steps.bgr:
            x = self.op("Gather", x, self.ints(2, 1, 0), axis=1)
        x = self.op("Sub", x, self.floats(np.reshape(steps.mean, (-1, 1, 1)))) if any(steps.mean) else x
        return x if set(steps.std) == {1} else self.op("Div", x, self.floats(np.reshape(steps.std, (-1, 1, 1))))
