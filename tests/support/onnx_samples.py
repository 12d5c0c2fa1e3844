"""Small ONNX files from ONNX's text syntax, and the comparison with onnxruntime that the tests share."""

import numpy as np
import onnx
import torch

from jitkit_converters.onnx.runtime import Session


def model_from(text, tensors=None, opset=17, ir_version=8):
    """`tensors` are initializers: arrays, lists of ints, or a tuple for random floats of that shape."""
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "local": 1]>\n'
    model = onnx.parser.parse_model(header + text)
    random = np.random.default_rng(0)
    for name, value in (tensors or {}).items():
        array = random.standard_normal(value).astype("f") if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def write_model(folder, text, tensors=None, *, name="model.onnx", side_file=None, **header):
    path = folder / name
    external = {"save_as_external_data": True, "location": side_file, "size_threshold": 0} if side_file else {}
    onnx.save(model_from(text, tensors, **header), path, **external)
    return path


def assert_equals_onnxruntime(module, path, *inputs, tolerance=1e-5):
    expected = Session(path, optimize=False)(*inputs)
    torch.testing.assert_close(module(*inputs), expected, rtol=tolerance, atol=tolerance)


def take_step(module, *inputs, lr=0.05):
    """One step of Adam, which every parameter must take part in."""
    optimizer = torch.optim.Adam(module.parameters(), lr)
    output = module(*inputs)
    output = output[0] if isinstance(output, tuple) else output
    (output.float() * torch.randn(output.shape)).sum().backward()
    idle = [name for name, parameter in module.named_parameters() if parameter.grad is None or not parameter.grad.any()]
    assert not idle, f"no gradient for {idle}"
    optimizer.step()


def written(loaded, folder, metadata=None):
    """Write a model as saving does, into a staging folder of its own."""
    staging = folder / f"staging{len(list(folder.iterdir()))}"
    staging.mkdir()
    loaded.source_file.write(loaded.module, staging / "model.onnx", metadata)
    return staging / "model.onnx"
