"""Overwrite parameters by name, and read their gradients under binary cross-entropy."""

import torch

import jitkit

jitkit.new("input 2, dense 1, sigmoid").save("logistic.pt")
model = jitkit.load("logistic.pt")

parameters = dict(model.named_parameters())
with torch.no_grad():
    parameters["dense1.weight"].copy_(torch.tensor([[0.5, -1.0]]))
    parameters["dense1.bias"].fill_(0.25)

inputs, targets = torch.tensor([[1.0, 2.0], [3.0, -1.0]]), torch.tensor([[1.0], [0.0]])
torch.nn.functional.binary_cross_entropy(model(inputs), targets).backward()
for name, parameter in parameters.items():
    print(f"Gradient of {name}: {parameter.grad.numpy()}")
