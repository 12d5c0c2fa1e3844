"""Make the files that `jitkit demo` embeds: a small digit model, and a sample of Fashion-MNIST.

    python tools/make_demo.py ../shared/data

Needs a torch that has torch.jit, so that the model is a TorchScript file from PyTorch's own writer.
"""

import io
import sys
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import jitkit

TARGET = Path(__file__).parent.parent / "jitkit" / "demo"
CLOTHES = ["T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


class Digits(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(*self.block(1, 16), *self.block(16, 32))
        self.dropout = nn.Dropout(0.2)
        self.fc = nn.Linear(32 * 7 * 7, 10)

    @staticmethod
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    def forward(self, x):
        return self.fc(self.dropout(self.features(x).flatten(1)))


def arrays(split, count=None):
    part = split.subset(slice(count))
    return part.images.take(part.rows, (1, 28, 28)), part.labels


def train_digits(folder):
    torch.manual_seed(0)
    model, (images, labels) = Digits(), arrays(jitkit.load_data(folder).train)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for rows in torch.randperm(len(labels)).split(128):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows] / 255), labels[rows]).backward()
        optimizer.step()
    return model.eval()


def save_without_paths(module, path):
    """The debug records hold the path of this source file."""
    buffer = io.BytesIO()
    torch.jit.save(module, buffer)
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(entry.filename), source.read(entry))


def main(data):
    save_without_paths(torch.jit.trace(train_digits(data / "mnist"), torch.zeros(1, 1, 28, 28)), TARGET / "digits.pt")
    fashion = jitkit.load_data(data / "fashion-mnist")
    stored = {}
    for name, split, count in (("train", fashion.train, 2000), ("test", fashion.test, 500)):
        images, labels = arrays(split, count)
        stored |= {f"x_{name}": images[:, 0].numpy(), f"y_{name}": np.array(CLOTHES)[labels.numpy()]}
    np.savez_compressed(TARGET / "fashion.npz", **stored)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
