"""Tune an ONNX text encoder, so that sentences on one topic get similar vectors."""

import torch
from torch import nn
from torch.nn import functional as F

import jitkit


class Encoder(nn.Module):
    """Stands in for a pretrained encoder; with a file of your own, start at `jitkit.load`."""

    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(40, 16), nn.Linear(16, 16)

    def forward(self, input_ids, attention_mask):
        weights = attention_mask.unsqueeze(-1).float()
        return (self.mix(self.words(input_ids)).tanh() * weights).sum(1) / weights.sum(1)


def sentences():
    """One for each of eight topics, which have five words each; shorter ones are padded."""
    input_ids = 5 * torch.arange(8)[:, None] + torch.randint(5, (8, 6))
    return input_ids, (torch.arange(6) < torch.randint(2, 7, (8, 1))).long()


def similarities(encoder):
    return F.normalize(encoder(*sentences())) @ F.normalize(encoder(*sentences())).T


def matched(encoder):
    return torch.stack([similarities(encoder).argmax(1) == torch.arange(8) for _ in range(20)]).float().mean().item()


torch.manual_seed(0)
jitkit.save(Encoder(), "encoder.onnx", sentences())

encoder = jitkit.load("encoder.onnx")
before = matched(encoder)
optimizer = torch.optim.AdamW(encoder.train().parameters(), 3e-2)
for _ in range(100):
    optimizer.zero_grad()
    F.cross_entropy(10 * similarities(encoder), torch.arange(8)).backward()
    optimizer.step()
encoder.save("tuned.onnx")

after = matched(jitkit.load("tuned.onnx"))
print(f"Sentences matched with their topic: {before:.0%} before, {after:.0%} after")
