"""Write fixtures/onnx: small networks as real exporters and quantizers leave them, with their expected outputs.

    python -m tools.make_onnx_fixtures

Needs a torch that has torch.jit, for the legacy exporter. Every model is exported at batch 1.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

from jitkit_converters.onnx import protos
from tools.architectures import ARCHITECTURES, Architecture
from tools.onnx_architectures import export

FOLDER = Path(__file__).parent.parent / "fixtures" / "onnx"


class PatchAttention(nn.Module):
    """A class token, and attention written out, with the batch size in every reshape."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 8, 4, 4)
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.norm = nn.LayerNorm(8)
        self.qkv = nn.Linear(8, 24)
        self.fc = nn.Linear(8, 10)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = self.norm(torch.cat([self.token.expand(len(x), -1, -1), x], 1))
        query, key, value = self.qkv(x).reshape(len(x), 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
        mixed = (query @ key.transpose(-1, -2) / 2).softmax(-1) @ value
        return self.fc(nn.functional.gelu(mixed.transpose(1, 2).reshape(len(x), 5, 8))[:, 0])


def plain_cnn():
    layers = [nn.Conv2d(3, 6, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(54, 12), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(12, 10))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, images):
        self.feeds = ({"x": image[None].numpy()} for image in images)

    def get_next(self):
        return next(self.feeds, None)


def save(model, name, architecture):
    for _, node in protos.sites(model):  # Stack traces, which hold this machine's paths.
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    model.graph.ClearField("metadata_props")
    onnx.save(model, FOLDER / f"{name}.onnx")
    (x,) = architecture.inputs(5, seed=1)
    np.savez(FOLDER / f"{name}.npz", x=x.numpy(), y=architecture.build()(x).detach().numpy())


def main():
    FOLDER.mkdir(exist_ok=True)
    chosen = {name: ARCHITECTURES[name] for name in ("small_residual", "lstm", "transformer")}
    chosen["patch_attention"] = Architecture(PatchAttention, (3, 8, 8))
    cnn = Architecture(plain_cnn, (3, 8, 8))
    with tempfile.TemporaryDirectory() as folder:
        plain, changed = Path(folder) / "plain.onnx", Path(folder) / "changed.onnx"
        for name, architecture in chosen.items():
            # Opset 14 has no LayerNormalization, so the legacy exporter writes it out.
            for exporter, options in (("dynamo", {}), ("legacy", {"opset_version": 14})):
                export(architecture.build(), architecture.inputs(1), plain, exporter, **options)
                save(onnx.load(plain), f"{name}_{exporter}", architecture)
        export(cnn.build(), cnn.inputs(1), plain, "legacy", input_names=["x"], opset_version=17)
        save(convert_float_to_float16(onnx.load(plain)), "cnn_float16", cnn)
        quantization.quantize_dynamic(plain, changed, weight_type=quantization.QuantType.QUInt8)
        save(onnx.load(changed), "cnn_dynamic", cnn)
        for form in (quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator):
            # Seven bits, because eight overflow in onnxruntime's kernels on some processors.
            options = {"quant_format": form, "per_channel": True, "reduce_range": True}
            options["activation_type"] = quantization.QuantType.QUInt8
            quantization.quantize_static(plain, changed, Calibration(cnn.inputs(64)[0]), **options)
            save(onnx.load(changed), f"cnn_{form.name.lower()}", cnn)


if __name__ == "__main__":
    main()
