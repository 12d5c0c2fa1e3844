"""Small data files in every format that jitkit reads, for the tests and the fuzzer."""

import io
import struct

import numpy as np
import torch
from PIL import Image

IDX_CODES = {"uint8": 8, "int8": 9, "int16": 11, "int32": 12, "float32": 13, "float64": 14}


def sample(count=12, side=6, classes=3, seed=0):
    """Bright noise within a black border, as digits have, and labels that cover every class."""
    images = np.zeros((count, side, side), np.uint8)
    images[:, 1:-1, 1:-1] = np.random.default_rng(seed).integers(0, 256, (count, side - 2, side - 2))
    return images, (np.arange(count) + 1) % classes


def idx_bytes(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, IDX_CODES[array.dtype.name], array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def npz_bytes(compressed=False, **arrays):
    buffer = io.BytesIO()
    (np.savez_compressed if compressed else np.savez)(buffer, **arrays)
    return buffer.getvalue()


def npy_bytes(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def picture_bytes(image, kind="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, kind, **options)
    return buffer.getvalue()


def csv_rows(images, labels, header=True, label_last=False, label_name="label"):
    pixels = images.reshape(len(images), -1)
    rows = [[str(label), *map(str, row)] for label, row in zip(labels, pixels, strict=True)]
    if header:
        rows.insert(0, [label_name, *(f"pixel{index}" for index in range(pixels.shape[1]))])
    return [[*row[1:], row[0]] for row in rows] if label_last else rows


def csv_text(rows, delimiter=",", newline="\n"):
    return "".join(delimiter.join(row) + newline for row in rows)


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def pixels_of(images, shape=None):
    """All of `images` as [N, C, H, W] on the scale 0..255."""
    return images.take(torch.arange(len(images)), shape or images.shape).float().numpy() * (255 / images.white)


def assert_holds(split, images, labels):
    np.testing.assert_allclose(pixels_of(split.images)[split.rows], images[:, None], atol=0.02)
    assert split.labels.dtype == torch.int64
    assert split.labels.tolist() == list(labels)
