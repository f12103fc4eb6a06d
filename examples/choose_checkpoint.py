"""Choose among DQN's checkpoints from its own replay buffer, without running any of them.

It needs stable-baselines3. Usage: python examples/choose_checkpoint.py [TRAINING_STEPS]
"""

import copy
import sys

from stable_baselines3 import DQN

import tdformer


def greedy(network):
    """The agent is trained on raw observations, so its network needs no normaliser."""
    return lambda observations: network.predict(observations, deterministic=True)[0]


steps = int(sys.argv[1]) if sys.argv[1:] else 20_000
settings = {"learning_rate": 2e-3, "target_update_interval": 200, "exploration_final_eps": 0.2}
agent, checkpoints = DQN("MlpPolicy", "CartPole-v1", seed=0, **settings), {}
for _ in range(4):
    agent.learn(steps // 4, reset_num_timesteps=False)
    checkpoints[f"step {agent.num_timesteps}"] = greedy(copy.deepcopy(agent.policy))

ranking = tdformer.compare(agent.replay_buffer, gamma=0.99, policies=checkpoints)
print(ranking)
