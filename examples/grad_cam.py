"""Grad-CAM: which parts of an image decide its class. `jitkit inspect` lists the names of the layers."""

from importlib.resources import files

import torch

import jitkit

model = jitkit.load(files("jitkit") / "demo" / "digits.pt")
image = torch.zeros(1, 1, 28, 28)
image[..., 5:23, 13:16] = 1

logits, values = jitkit.intermediates(model, "features.6", image)
features = values["features.6"]
[gradient] = torch.autograd.grad(logits.max(), features)
heat = (gradient.mean((2, 3), keepdim=True) * features).sum(1).relu()[0].detach()

print(f"The model reads a {logits.argmax()}, mostly from here:")
for row in (heat / heat.max() * 4).round().int():
    print("".join(" .:*#"[level] * 2 for level in row))
