"""Train Stable-Baselines3 in a model of a log, and then try the policy in the true simulator.

The log has random pushes of CartPole. PPO never sees the simulator.
Usage: python examples/train_in_model.py [STEPS]
"""

import sys

import gymnasium as gym
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import tdformer
from tdformer.tasks import collect


class WithinTheLog(gym.Wrapper):
    """It ends an episode that leaves what the log covers, or PPO could exploit the model there."""

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or info["left_range"], truncated, info


steps = int(sys.argv[1]) if sys.argv[1:] else 20_000
log = collect("CartPole-v1", episodes=200, workers=1).log
logged = len(log["rewards"]) / 200
model = tdformer.fit_model(log, quick=True)
print(model.backtest(steps=10))

environment = WithinTheLog(model.as_env())
learner = PPO("MlpPolicy", environment, n_steps=512, seed=0, device="cpu").learn(steps)

simulator = Monitor(gym.make("CartPole-v1"))
simulator.reset(seed=0)
in_simulator, _ = evaluate_policy(learner, simulator, n_eval_episodes=10)
print(f"The pole stays up for {logged:.0f} steps in the log, and {in_simulator:.0f} under PPO.")
