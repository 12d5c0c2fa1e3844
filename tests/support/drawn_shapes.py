"""Images of discs and squares, with their boxes in each annotation format."""

import json

import numpy as np
from PIL import Image, ImageDraw

from tests.support.data_samples import picture_bytes, write_files

CLASSES = ("disc", "square")


def scenes(count, seed=0, size=(96, 72)):
    """Each an image and its boxes: x1, y1, x2, y2 and the class's number. Every eighth has none."""
    random = np.random.default_rng(seed)
    for number in range(count):
        image, boxes = Image.fromarray(random.integers(20, 70, (*size[::-1], 3), np.uint8)), []
        for half in (0, 1) if number % 8 != 7 else ():
            width, height = (random.uniform(0.2, 0.4, 2) * size[0]).astype(int).tolist()
            x = half * size[0] // 2 + int(random.integers(size[0] // 2 - width))
            y, label = int(random.integers(size[1] - height)), int(random.integers(2))
            draw = ImageDraw.Draw(image)
            shape, colour = (draw.rectangle, (70, 150, 250)) if label else (draw.ellipse, (250, 190, 60))
            shape((x, y, x + width - 1, y + height - 1), colour)
            boxes.append((x, y, x + width, y + height, label))
        yield image, boxes


def voc_text(boxes, size, classes=CLASSES):
    tags = ("xmin", "ymin", "xmax", "ymax")
    objects = "".join(
        f"<object><name>{classes[label]}</name><bndbox>"
        + "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, box, strict=True))
        + "</bndbox></object>\n"
        for *box, label in boxes
    )
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>\n{objects}</annotation>"


def yolo_text(boxes, size):
    rows = ((k, (a + c) / 2, (b + d) / 2, c - a, d - b) for a, b, c, d, k in boxes)
    return "".join(f"{k} {' '.join(f'{v / s:.6f}' for v, s in zip(row, size * 2, strict=True))}\n" for k, *row in rows)


def coco_document(drawn, classes=CLASSES):
    found = [(image, box) for image, (_, boxes) in enumerate(drawn) for box in boxes]
    return {
        "images": [
            {"id": n, "file_name": f"{n}.png", "width": image.width, "height": image.height}
            for n, (image, _) in enumerate(drawn)
        ],
        "categories": [{"id": label + 1, "name": name} for label, name in enumerate(classes)],
        "annotations": [
            {"id": n, "image_id": image, "category_id": k + 1, "bbox": [a, b, c - a, d - b], "iscrowd": 0}
            | {"area": (c - a) * (d - b)}
            for n, (image, (a, b, c, d, k)) in enumerate(found, 1)
        ],
    }


def annotated_files(kind, splits):
    """`splits` has the scenes by the name of their split."""
    files = {}
    for split, drawn in splits.items():
        if kind == "coco":
            files[f"annotations/instances_{split}2017.json"] = json.dumps(coco_document(drawn))
        for n, (image, boxes) in enumerate(drawn):
            if kind == "voc":
                files[f"{split}/Annotations/{n}.xml"] = voc_text(boxes, image.size)
            elif kind == "yolo":
                files[f"labels/{split}/{n}.txt"] = yolo_text(boxes, image.size)
            folder = {"voc": f"{split}/JPEGImages", "coco": f"{split}2017", "yolo": f"images/{split}"}[kind]
            files[f"{folder}/{n}.png"] = picture_bytes(image)
    if kind == "yolo":
        places = "".join(f"{split}: ../images/{split}\n" for split in splits)
        files["data.yaml"] = f"{places}names: [{', '.join(CLASSES)}]\n"
    return files


def shapes_folder(folder, kind="voc", train=48, test=16, size=(96, 72)):
    splits = {"train": list(scenes(train, 0, size)), "test": list(scenes(test, 1, size))}
    return write_files(folder, annotated_files(kind, splits))
