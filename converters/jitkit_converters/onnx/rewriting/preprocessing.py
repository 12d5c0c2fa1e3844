"""A graph that starts from uint8 RGB images of any size.

An image is resized by a matrix for each axis, which the graph computes from the image's shape. ONNX's own Resize has
`antialias` only from opset 18, and OpenVINO passes over that attribute without a word.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.rewriting import editing
from jitkit_converters.protocol import ImageSteps

PREFIX = "preprocessing/"
"""Of the names of the added nodes, which no other dtype may be applied to."""
_OPSET = 11
_FLOAT, _DOUBLE, _INT64 = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64


def with_preprocessing(model: ir.Model, steps: ImageSteps) -> ir.Model:
    model = editing.at_least(model, _OPSET, "Preprocessing")
    editor, old = _Steps(model, PREFIX), model.graph.inputs[0]
    if old.dtype is None:
        raise JitkitError(f"The model's input {old.name} is no tensor, so no image can be put there.")
    if steps.size is None and old.shape and all(isinstance(size, int) for size in old.shape[1:]):
        raise JitkitError(
            f"The model takes only {list(old.shape[1:])}, and jitkit feeds it larger images tile by tile, which a file "
            "cannot do. Give --resize squash to have them resized, or name the free axes with --input-shape."
        )
    shape = ir.Shape([old.shape[0] if old.shape else "batch", "image_height", "image_width", 3])
    images = ir.Value(name=old.name, type=ir.TensorType(ir.DataType.UINT8), shape=shape)
    x = editor.op("Transpose", images, perm=[0, 3, 2, 1] if steps.transpose else [0, 3, 1, 2])
    x = editor.op("Cast", x, to=_FLOAT)
    x = editor.op("Sub", editor.floats(255), x) if steps.invert else x
    x = editor.coloured(x if steps.size is None else editor.placed(x, steps), steps)
    x = x if old.dtype.is_floating_point() else editor.op("Round", x)
    x = editor.op("Transpose", x, perm=[0, 2, 3, 1]) if steps.channels_last else x
    x = x if steps.reshape is None else editor.op("Reshape", x, editor.ints([0, *steps.reshape]))
    x = x if old.dtype == _FLOAT else editor.op("Cast", x, to=old.dtype)
    x.type, x.shape = old.type, old.shape
    old.replace_all_uses_with(x)
    model.graph.inputs[0] = images
    return model


class _Steps(editing.Editor):
    def ints(self, values: Any) -> ir.Value:
        return self.constant(values, dtype=np.int64)

    def floats(self, values: Any) -> ir.Value:
        return self.constant(values, dtype=np.float32)

    def placed(self, x: ir.Value, steps: ImageSteps) -> ir.Value:
        assert steps.size is not None
        own = self.op("Gather", self.op("Shape", x), self.ints([2, 3]))
        resized = self._resized(own, steps)
        start = self.op("Div", self.op("Sub", resized, self.ints(steps.size)), self.ints(2))  # Rounded towards zero.
        start = start if steps.centered or steps.rule != "letterbox" else self.ints([0, 0])
        (rows, in_rows), (columns, in_columns) = (
            self._matrix(steps.interpolation, size, *(self._at(each, axis) for each in (own, resized, start)))
            for axis, size in enumerate(steps.size)
        )
        x = self.op("MatMul", self.op("MatMul", rows, x), self.op("Transpose", columns, perm=[1, 0]))
        if steps.interpolation == "bicubic":
            x = self.op("Clip", x, self.floats(0), self.floats(255))
        if steps.rule == "letterbox":
            inside = self.op("And", in_rows, self.op("Reshape", in_columns, self.ints([1, -1])))
            x = self.op("Where", inside, x, self.floats(steps.fill))
        return x

    def _resized(self, own: ir.Value, steps: ImageSteps) -> ir.Value:
        """The height and width of the whole image, before it is cropped or padded."""
        if steps.rule == "squash":
            return self.ints(steps.resized)
        wanted, own = self.constant(steps.resized, dtype=np.float64), self.op("Cast", own, to=_DOUBLE)
        if steps.rule == "crop":
            across = self.op("Mul", self.constant(steps.resized[::-1], dtype=np.float64), own)
            sides, least = self.op("Floor", self.op("Div", across, self.op("Gather", own, self.ints([1, 0])))), wanted
        else:
            scale = self.op("ReduceMin", self.op("Div", wanted, own))
            sides, least = self.op("Round", self.op("Mul", own, scale)), self.constant(1, dtype=np.float64)
        return self.op(
            "Cast", self.op("Max", *(self.op("Cast", each, to=_FLOAT) for each in (sides, least))), to=_INT64
        )

    def _at(self, sizes: ir.Value, axis: int) -> ir.Value:
        return self.op("Cast", self.op("Gather", sizes, self.ints(axis)), to=_FLOAT)

    def _matrix(
        self, interpolation: str, size: int, own: ir.Value, resized: ir.Value, start: ir.Value
    ) -> tuple[ir.Value, ir.Value]:
        """[size, own] with the weights of Pillow's filters, and [size, 1] with where the image is."""
        zero, one = self.floats(0), self.floats(1)
        centres = self.op("Add", self.op("Range", self.floats(0.5), self.floats(size), one), start)
        centres = self.op("Reshape", centres, self.ints([-1, 1]))
        step = self.op("Div", own, resized)
        pixels = self.op("Add", self.op("Range", zero, own, one), self.floats(0.5))
        offsets = self.op("Sub", pixels, self.op("Mul", centres, step))
        distance = self.op("Div", self.op("Abs", offsets), self.op("Max", step, one))
        if interpolation == "bicubic":
            distance = self.op("Min", distance, self.floats(2))
            near, far = self._polynomial(distance, 1.5, -2.5, 0, 1), self._polynomial(distance, -0.5, 2.5, -4, 2)
            weights = self.op("Where", self.op("Less", distance, one), near, far)
        else:
            weights = self.op("Relu", self.op("Sub", one, distance))
        inside = self.op("And", self.op("Greater", centres, zero), self.op("Less", centres, resized))
        return self.op("Div", weights, self.op("Where", inside, self._sum(weights, 1), one)), inside

    def _polynomial(self, x: ir.Value, *coefficients: float) -> ir.Value:
        result = self.floats(coefficients[0])
        for each in coefficients[1:]:
            result = self.op("Add", self.op("Mul", result, x), self.floats(each))
        return result

    def _sum(self, x: ir.Value, axis: int) -> ir.Value:
        if self.model.opset_imports[""] < 13:
            return self.op("ReduceSum", x, axes=[axis])
        return self.op("ReduceSum", x, self.ints([axis]))

    def coloured(self, x: ir.Value, steps: ImageSteps) -> ir.Value:
        if steps.grey is not None:
            x = self._sum(self.op("Mul", x, self.floats(np.reshape(steps.grey, (3, 1, 1)))), 1)
        elif steps.bgr:
            x = self.op("Gather", x, self.ints([2, 1, 0]), axis=1)
        x = self.op("Sub", x, self.floats(np.reshape(steps.mean, (-1, 1, 1)))) if any(steps.mean) else x
        return x if set(steps.std) == {1} else self.op("Div", x, self.floats(np.reshape(steps.std, (-1, 1, 1))))
