"""Writes docs/detection.png: a tiny detector's boxes on drawn shapes, beside the true ones."""

import tempfile
from pathlib import Path

from PIL import Image

import jitkit
from jitkit.tasks.detection.pictures import with_boxes
from tests.support.drawn_shapes import CLASSES, scenes, shapes_folder

ROOT = Path(__file__).parents[2]
SIDE, GAP = 288, 8


def main():
    model = jitkit.load(ROOT / "fixtures" / "detectors" / "yolov8.pt")
    with tempfile.TemporaryDirectory() as folder:
        jitkit.fit(model, shapes_folder(Path(folder)), new_head=True, epochs=15, lr=1e-2, schedule="one-cycle")
    image, boxes = next(scenes(1, 3))
    truth = [(box[:4], box[4], CLASSES[box[4]]) for box in boxes]
    found = [(b.box, b.label, f"{b.name} {b.score:.2f}") for b in jitkit.predict(model, image)[0].confident]
    panels = [with_boxes(image, each, SIDE) for each in (truth, found)]
    picture = Image.new("RGB", (2 * SIDE + GAP, panels[0].height), "white")
    for place, panel in enumerate(panels):
        picture.paste(panel, (place * (SIDE + GAP), 0))
    picture.quantize(32, Image.Quantize.FASTOCTREE).save(ROOT / "docs" / "detection.png", optimize=True)


if __name__ == "__main__":
    main()
