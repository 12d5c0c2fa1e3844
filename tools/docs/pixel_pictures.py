"""Draws the pictures of docs/segmentation.md and docs/image-to-image.md, with small models that it trains."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

import jitkit
from jitkit.tasks.segmentation.sections import painted
from tests.support.shapes import drawn, pairs_folder

DOCS = Path(__file__).parents[2] / "docs"
SIZE = (48, 64)


def trained(root, make, names, **settings):
    """Gives the first test sample's two pictures, and the prediction."""
    torch.manual_seed(0)
    layers = [layer for width in (3, 16) for layer in (nn.Conv2d(width, 16, 3, padding=1), nn.ReLU())]
    model, data = nn.Sequential(*layers, nn.Conv2d(16, 3, 3, padding=1)), pairs_folder(root, make, names, (64, 1))
    jitkit.fit(model, data, lr=5e-3, schedule="one-cycle", normalize="unit", **settings)
    [answer] = jitkit.predict(model, data / "test" / names[0], output=root / "out")
    return *make(1000), np.array(Image.open(answer.output))


def write(name, panels):
    height, width = (3 * side for side in SIZE)
    sheet = Image.new("RGB", (len(panels) * (width + 8) - 8, height + 20), "white")
    for number, (title, picture) in enumerate(panels.items()):
        sheet.paste(picture.resize((width, height), Image.Resampling.NEAREST), (number * (width + 8), 0))
        ImageDraw.Draw(sheet).text((number * (width + 8), height + 3), title, "black", font_size=13)
    sheet.save(DOCS / name, optimize=True)


def noisy(seed):
    image, mask = drawn(seed, SIZE)
    return image, np.array([(60, 60, 90), (210, 70, 50), (70, 200, 90)], np.uint8)[mask]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        pixels, *masks = trained(Path(scratch, "a"), lambda seed: drawn(seed, SIZE), ("images", "masks"), epochs=3)
        image = Image.fromarray(pixels)
        truth, predicted = (painted(image, mask.astype(int)) for mask in masks)
        write("segmentation.png", {"Image": image, "Truth": truth, "Prediction": predicted})
        pictures = map(Image.fromarray, trained(Path(scratch, "b"), noisy, ("inputs", "targets"), epochs=20))
        write("image-to-image.png", dict(zip(("Input", "Truth", "Prediction"), pictures, strict=True)))
