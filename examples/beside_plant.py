"""Let the agent improve on a plant's own controller, within a band and clear of an alarm.

The oven is made up. Its temperature follows the heater after four steps of dead time, and the
setpoint changes now and then. Its proportional controller is slow, and leaves an offset.
Usage: python examples/beside_plant.py [STEPS]
"""

import sys

import gymnasium as gym
import numpy as np

import tdformer

TRIAL = 150  # steps
DEAD_TIME = 4


class Oven(gym.Env):
    observation_space = gym.spaces.Dict(
        setpoint=gym.spaces.Box(150, 210, ()), temp=gym.spaces.Box(0, 400, ())
    )
    action_space = gym.spaces.Box(0, 100, (1,))  # the heater's power in %

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temp, self.setpoint, self.steps = 180.0, 180.0, 0
        self.on_the_way = [50.0] * DEAD_TIME
        return self.readings(), {}

    def step(self, action):
        reward = -abs(self.setpoint - self.temp)
        self.on_the_way.append(float(action[0]))
        steady = 30 + 3 * self.on_the_way.pop(0)
        self.temp += 0.1 * (steady - self.temp) + 0.1 * self.np_random.normal()
        if self.np_random.random() < 0.03:
            self.setpoint = self.np_random.uniform(160, 200)
        self.steps += 1
        return self.readings(), reward, False, self.steps == TRIAL, {}

    def readings(self):
        return {"setpoint": np.array(self.setpoint), "temp": np.array(self.temp)}


def controller(o):
    return 50 + 0.4 * (o["setpoint"] - o["temp"])


def mean_error(agent, oven, trials=3):
    """Run some fresh trials without exploration."""
    total = 0.0
    for seed in range(trials):
        agent.reset()
        observation, _ = oven.reset(seed=seed)
        for _ in range(TRIAL):
            observation, reward, *_ = oven.step(agent.act(observation, explore=False))
            total -= reward
    return total / (trials * TRIAL)


def main(steps):
    oven = Oven()
    agent = tdformer.Agent(
        oven.observation_space,
        oven.action_space,
        baseline=controller,
        max_deviation=5,
        unsafe=lambda o: o["temp"] > 210,
    )
    before = mean_error(agent, oven)  # with no steps yet, it is the controller
    agent.learn(oven, steps)
    after = mean_error(agent, oven)
    print(f"mean error: {before:.2f} °C under the controller, {after:.2f} °C under the agent")
    print(f"steps in alarm while learning: {agent.unsafe_steps}")
    return before, after, agent.unsafe_steps


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1500)
