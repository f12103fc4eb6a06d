"""Score SAC's policy on a fixed log while it trains, and show that in Stable-Baselines3's logger.

The log is fitted once, so each score takes a moment and no episode in the environment. It needs
stable-baselines3. Usage: python examples/score_during_training.py [TRAINING_STEPS]
"""

import sys

from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import BaseCallback

import tdformer


class OfflineScore(BaseCallback):
    """This callback logs the policy's estimated value, with its interval, every so many steps."""

    def __init__(self, evaluator: tdformer.Evaluator, every: int) -> None:
        super().__init__()
        self.evaluator, self.every = evaluator, every
        self.results: dict[int, tdformer.Result] = {}

    def _on_step(self) -> bool:
        if self.n_calls % self.every == 0:
            self.results[self.num_timesteps] = result = self.evaluator.evaluate(self.model)
            low, high = result.interval or (None, None)
            scores = {"value": result.value, "low": low, "high": high, "status": result.status}
            for name, score in scores.items():
                self.logger.record(f"offline/{name}", score)
            self.logger.dump(self.num_timesteps)
        return True


steps = int(sys.argv[1]) if sys.argv[1:] else 6000
agent = SAC("MlpPolicy", "Pendulum-v1", seed=0, learning_starts=steps, verbose=1)
agent.learn(steps, log_interval=None)  # random actions, which stand in for your own log

scorer = OfflineScore(tdformer.fit(agent.replay_buffer, gamma=0.95), every=steps // 3)
agent.learn(steps, scorer, log_interval=None, reset_num_timesteps=False)
