"""Define a model, pretrain it on bandits, let it play new ones, and ask what it has learned.

Usage: python examples/learn_to_explore.py [STEPS]
"""

import sys

import torch
from torch import nn

from tdformer import tasks
from tdformer.pretraining import Recipe, closest_algorithms, play, pretrain

steps = int(sys.argv[1]) if sys.argv[1:] else 1500
bandits = tasks.Bandits(arms=5)


class ArmScorer(nn.Module):
    """It scores each arm by how often it was pulled, and by what that paid."""

    def __init__(self):
        super().__init__()
        self.score = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 1))

    def forward(self, context, queries):
        pulled = nn.functional.one_hot(context.actions, bandits.arms)  # (tasks, n, arms)
        pulls = pulled.sum(dim=1) + 1.0
        paid = (pulled * context.rewards[..., None]).sum(dim=1)
        scores = self.score(torch.stack([paid / pulls, 1 / pulls], dim=-1))
        return scores.mT.expand(-1, queries.shape[1], -1)  # (tasks, queries, arms)


recipe = Recipe(objective="distillation", steps=steps, context=100, learning_rate=0.02)
model = pretrain(ArmScorer(), bandits, recipe).models[0]

regret = {}
for name, player in {"model": model, "Thompson sampling": "teacher", "chance": "random"}.items():
    played = play(player, bandits, episodes=100, temperature=1)
    regret[name] = played.regret.sum(dim=1).mean()
    print(f"Regret of {name} in 100 pulls: {regret[name]:.1f}")

matches = closest_algorithms(model, bandits, context=10, max_depth=4, logits=True)
print("The nearest algorithms:", *matches[:3], sep="\n  ")
