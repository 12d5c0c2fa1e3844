"""Policy-gradient steps (REINFORCE) on a loaded policy: in each of four states, one action pays."""

import torch

import jitkit

jitkit.new("input 4, dense 16, tanh, dense 3").save("policy.pt")
policy = jitkit.load("policy.pt").train()
optimizer = torch.optim.Adam(policy.parameters(), 2e-2)
paying_action = torch.tensor([2, 0, 1, 2])

torch.manual_seed(0)
history = []
for _ in range(60):
    states = torch.randint(4, (128,))
    choice = torch.distributions.Categorical(logits=policy(torch.eye(4)[states]))
    actions = choice.sample()
    rewards = (actions == paying_action[states]).float()

    optimizer.zero_grad()
    (-choice.log_prob(actions) * (rewards - rewards.mean())).mean().backward()
    optimizer.step()
    history.append(rewards.mean().item())

print(f"Mean reward: {history[0]:.2f} at first, {history[-1]:.2f} at last")
