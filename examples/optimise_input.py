"""Optimise an input through a frozen model: find an image that a digit classifier takes for a 3."""

from importlib.resources import files

import torch

import jitkit

model = jitkit.load(files("jitkit") / "demo" / "digits.pt").requires_grad_(False)

image = torch.zeros(1, 1, 28, 28, requires_grad=True)
optimizer = torch.optim.Adam([image], 0.05)
for _ in range(60):
    optimizer.zero_grad()
    (torch.nn.functional.cross_entropy(model(image), torch.tensor([3])) + image.mean()).backward()
    optimizer.step()
    with torch.no_grad():
        image.clamp_(0, 1)

chance = model(image).softmax(1)[0, 3].item()
print(f"The model gives the image a chance of {chance:.0%} of being a 3")
