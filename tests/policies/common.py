import logging
import warnings

import gymnasium as gym
import numpy as np
import torch

from tdformer.policies.calling import UserPolicy


class Task(gym.Env):
    """One step from a random observation."""

    def __init__(self, observations=None, actions=None):
        self.observation_space = observations or gym.spaces.Box(-1, 1, (1,))
        self.action_space = actions or gym.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


class Calling(torch.nn.Module):
    """A module that computes `function(inner, *inputs)`."""

    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, *inputs):
        return self.function(self.inner, *inputs)


def ask(policy, observations, *arguments, seed=0, **options):
    own = UserPolicy(policy, *arguments, **options)
    return own(np.asarray(observations), np.random.default_rng(seed))


def traced(module, path, *examples, inputs=("input",), outputs=None, rows=True, **options):
    """Write an ONNX file with the quick exporter, which most libraries' recipes use."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    options |= {"dynamic_axes": {name: {0: "rows"} for name in inputs}} if rows else {}
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(inputs), "output_names": outputs}
        torch.onnx.export(module, examples, path, dynamo=False, **names, **options)
    return path
