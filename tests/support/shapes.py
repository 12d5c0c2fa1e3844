"""Drawn shapes with their masks, and small models that give a map."""

import numpy as np
from PIL import Image, ImageDraw

from tests.support.data_samples import picture_bytes, write_files
from tests.support.samples import onnx_file


def drawn(seed, size=(24, 32)):
    """A red box (1) and a green disc (2) on a noisy ground (0)."""
    random, mask = np.random.default_rng(seed), Image.new("L", size[::-1])
    for label, draw in ((1, ImageDraw.Draw(mask).rectangle), (2, ImageDraw.Draw(mask).ellipse)):
        corner = random.uniform(0, 0.55, 2) * mask.size
        draw([*corner, *(corner + 0.4 * np.array(mask.size))], fill=label)
    colours = np.array([(60, 60, 90), (210, 70, 50), (70, 200, 90)])
    return (colours[np.array(mask)] + random.integers(-30, 30, (*size, 3))).astype(np.uint8), np.array(mask)


def pairs_folder(root, make, names=("images", "masks"), counts=(16, 4)):
    """`make` gives the two pictures of a seed."""
    seeds = {"train": range(counts[0]), "test": range(1000, 1000 + counts[1])}
    files = {
        f"{split}/{name}/{seed}.png": picture_bytes(picture)
        for split in seeds
        for seed in seeds[split]
        for name, picture in zip(names, make(seed), strict=True)
    }
    return write_files(root, files)


def segmenter_file(path, classes=3, ending="y = Identity(z)", output="float[N, K, 24, 32]", stride=1, batch="N"):
    """Takes RGB images of 24 x 32. `ending` makes y of the logits z."""
    output = output.replace("K", str(classes)).replace("N", str(batch))
    text = f"""g (float[{batch}, 3, 24, 32] x) => ({output} y) {{
        a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
        r = Relu(a)
        h = AveragePool<kernel_shape = [{stride}, {stride}], strides = [{stride}, {stride}]>(r)
        z = Conv(h, w2, b2)
        {ending}
    }}"""
    return onnx_file(path, text, w1=(8, 3, 3, 3), b1=(8,), w2=(classes, 8, 1, 1), b2=(classes,))


def enlarger_file(path, size="16, 16", output="32, 32", after="y = Identity(z)"):
    """Doubles grey images by repeating each pixel, and adds a little of its own."""
    text = f"""g (float[N, 1, {size}] x) => (float[N, 1, {output}] y) {{
        a = Conv<pads = [1, 1, 1, 1]>(x, w)
        z = DepthToSpace<blocksize = 2>(a)
        {after}
    }}"""
    weight = np.random.default_rng(0).normal(0, 0.01, (4, 1, 3, 3)).astype(np.float32)
    weight[:, 0, 1, 1] += 1
    return onnx_file(path, text, w=weight)
