"""Two loaded models with an optimizer each: a small GAN that learns to draw points around (2, -1)."""

import torch
from torch.nn.functional import softplus

import jitkit

jitkit.new("input 4, dense 16, relu, dense 2").save("generator.pt")
jitkit.new("input 2, dense 16, leakyrelu 0.2, dense 1", seed=1).save("critic.pt")
generator, critic = jitkit.load("generator.pt").train(), jitkit.load("critic.pt").train()
generator_optimizer = torch.optim.Adam(generator.parameters(), 2e-3, betas=(0.5, 0.99))
critic_optimizer = torch.optim.Adam(critic.parameters(), 1e-2, betas=(0.5, 0.99))

torch.manual_seed(0)
for _ in range(500):
    real = torch.tensor([2.0, -1.0]) + 0.5 * torch.randn(64, 2)
    fake = generator(torch.randn(64, 4))

    critic_optimizer.zero_grad()
    (softplus(-critic(real)) + softplus(critic(fake.detach()))).mean().backward()
    critic_optimizer.step()

    generator_optimizer.zero_grad()
    softplus(-critic(fake)).mean().backward()
    generator_optimizer.step()

centre = generator(torch.randn(1000, 4)).detach().mean(0)
print(f"The generated points lie around ({centre[0]:.1f}, {centre[1]:.1f})")
