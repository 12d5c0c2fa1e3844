"""Fine-tune a loaded model in a loop of your own, with a loss of your own."""

from importlib.resources import files

import torch

import jitkit

demo = files("jitkit") / "demo"
model = jitkit.load(demo / "digits.pt")
train = jitkit.load_data(demo / "fashion.npz").train
images = train.images.take(train.rows, (1, 28, 28)) / train.images.white


def focal_loss(logits, labels):
    surprise = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    return ((1 - (-surprise).exp()) ** 2 * surprise).mean()


@torch.no_grad()
def accuracy():
    return (model.eval()(images[:300]).argmax(1) == train.labels[:300]).float().mean().item()


torch.manual_seed(0)
before = accuracy()
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
model.train()
for _ in range(60):
    batch = torch.randint(300, len(images), (32,))
    optimizer.zero_grad()
    focal_loss(model(images[batch]), train.labels[batch]).backward()
    optimizer.step()
after = accuracy()

model.save("tuned.pt")
print(f"Accuracy on 300 images that were held out: {before:.0%} before, {after:.0%} after")
