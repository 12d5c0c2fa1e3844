"""Write fixtures/torchscript/old with the installed torch, and beside each file what that torch gives for it.

    python tools/torchscript_old_fixtures.py

The committed files come from torch 1.0.1, 1.2.0, 1.4.0 and 1.8.1, so this script keeps to Python 3.7.
The file with XNNPACK operators needs 1.8.
"""

import json
import zipfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

FOLDER = Path(__file__).parent.parent / "fixtures" / "torchscript" / "old"
RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2))
        self.up, self.clip = nn.ConvTranspose2d(2, 2, 2, stride=2, groups=2), nn.ReLU6()
        self.drop, self.fc = nn.Dropout(), nn.Linear(32, 3)

    def forward(self, x):
        x = F.interpolate(
            self.clip(self.up(self.features(x)) * 20), scale_factor=2, mode="bilinear", align_corners=True
        )
        return F.log_softmax(self.fc(self.drop(x.view(x.size(0), -1))), 1)


class Scripted(torch.jit.ScriptModule):
    def __init__(self):
        super().__init__()
        self.fc, self.drop = nn.Linear(4, 3), nn.Dropout()

    @torch.jit.script_method
    def forward(self, x):
        for _ in range(2):
            x = x + 1
        if self.training:
            x = x * 2
        return self.drop(self.fc(x))


class Changed(nn.Module):
    """Operators that mean something else today, or are gone."""

    def forward(self, x):
        grid = F.affine_grid(torch.tensor([[[0.7, 0.1, 0.0], [0.0, 0.8, 0.1]]]), torch.Size([1, 1, 2, 2]))
        parts = [
            ((x * 10).long() / 3).float(),
            torch.full([2], 7) / 2,
            torch.stft(x, 4),
            torch.rfft(x, 1),
            torch.irfft(torch.rfft(x, 1), 1, signal_sizes=[8]),
            F.grid_sample(x.view(1, 1, 4, 4), grid),
            x.masked_fill(x > 0, 2),
        ]
        return torch.cat([part.reshape(-1) for part in parts])


class Spaced(torch.jit.ScriptModule):
    if RELEASE == (1, 8):

        @torch.jit.script_method
        def forward(self, x):
            return torch.cat([torch.linspace(0, 1), torch.logspace(0, 1), F.gelu(x)])


def quantized(images):
    model = torch.quantization.QuantWrapper(nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU())).eval()
    model.qconfig = torch.quantization.default_qconfig
    torch.quantization.prepare(model, inplace=True)
    model(images)
    torch.quantization.convert(model, inplace=True)
    return model.eval()


def store(name, script, x, lite=False):
    path = FOLDER / "{}_{}_{}.pt{}".format(name, *RELEASE, "l" * lite)
    (script._save_for_lite_interpreter if lite else script.save)(str(path))
    with zipfile.ZipFile(str(path)) as source:
        entries = {entry: source.read(entry) for entry in source.namelist()}
    with zipfile.ZipFile(str(path), "w") as target:
        for entry, data in entries.items():
            # Debug records hold this machine's paths.
            if not entry.endswith(".debug_pkl") and "/debug/" not in entry:
                target.writestr(zipfile.ZipInfo(entry), data, zipfile.ZIP_DEFLATED)
    Path(str(path) + ".json").write_text(json.dumps({"input": x.tolist(), "output": script(x).tolist()}))


def main():
    FOLDER.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    images, model = torch.randn(2, 1, 4, 4), Classifier().eval()
    traced = torch.jit.trace(model, images[:1])
    store("traced", traced, images)
    store("scripted", Scripted().eval(), torch.randn(2, 4))
    if RELEASE < (1, 5):
        signal = torch.randn(2, 8)
        store("changed", torch.jit.trace(Changed().eval(), signal), signal)
    if RELEASE == (1, 4):
        store("int8", torch.jit.script(quantized(images)), images)
    if RELEASE == (1, 8):
        from torch.utils.mobile_optimizer import optimize_for_mobile

        store("spaced", Spaced().eval(), torch.randn(3))
        for lite in (False, True):
            store("xnnpack", optimize_for_mobile(traced), images, lite)


if __name__ == "__main__":
    main()
