"""What a practitioner would otherwise fit. Each returns values at the query states."""

import copy

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingRegressor

from benchmarks.cache import Arrays

MLP_CHECKPOINTS = (10_000, 20_000)


def _inputs(log: Arrays, queries: np.ndarray) -> list[np.ndarray]:
    """States, next states and queries: standardised, or one-hot where they are ids."""
    parts = [log["observations"], log["next_observations"], queries]
    if queries.ndim == 1:
        one_hot = np.eye(max(part.max() for part in parts) + 1)
        return [one_hot[part] for part in parts]
    mean, spread = parts[0].mean(axis=0), parts[0].std(axis=0)
    return [(part - mean) / np.where(spread > 1e-8, spread, 1) for part in parts]


def linear_lstd(log: Arrays, gamma: float, queries: np.ndarray) -> np.ndarray:
    now, after, asked = (np.c_[x, np.ones(len(x))] for x in _inputs(log, queries))
    system = now.T @ (now - gamma * ~log["terminals"][:, None] * after)
    return asked @ np.linalg.solve(system + 1e-3 * np.eye(len(system)), now.T @ log["rewards"])


def boosted_returns(log: Arrays, gamma: float, queries: np.ndarray, seed: int) -> np.ndarray:
    """Gradient boosting on discounted returns, refitted so that cut-off ones gain a tail."""
    now, after, asked = _inputs(log, queries)
    tails = np.zeros(len(now))
    for _ in range(4 if log["timeouts"].any() else 1):
        returns, future = np.zeros(len(now)), 0.0
        for i in reversed(range(len(now))):
            if log["terminals"][i] or log["timeouts"][i]:
                future = tails[i] * log["timeouts"][i]
            future = returns[i] = log["rewards"][i] + gamma * future
        model = HistGradientBoostingRegressor(early_stopping=True, random_state=seed)
        tails = model.fit(now, returns).predict(after)
    return model.predict(asked)


def td_mlp(
    log: Arrays,
    gamma: float,
    queries: np.ndarray,
    seed: int,
    checkpoints: tuple[int, ...] = MLP_CHECKPOINTS,
) -> np.ndarray:
    """A 256×256 critic trained by TD. One row of predictions per checkpoint."""
    torch.manual_seed(seed)
    now, after, asked = (torch.tensor(x, dtype=torch.float32) for x in _inputs(log, queries))
    scale = float(np.sqrt(np.mean(log["rewards"] ** 2))) or 1.0
    rewards = torch.tensor(log["rewards"] / scale, dtype=torch.float32)
    discounts = torch.tensor(gamma * ~log["terminals"], dtype=torch.float32)
    critic = torch.nn.Sequential(
        torch.nn.Linear(now.shape[1], 256),
        torch.nn.ReLU(),
        torch.nn.Linear(256, 256),
        torch.nn.ReLU(),
        torch.nn.Linear(256, 1),
        torch.nn.Flatten(0),
    )
    target = copy.deepcopy(critic).requires_grad_(False)
    optimiser = torch.optim.Adam(critic.parameters(), lr=3e-4, fused=True)
    predictions = []
    torch.set_flush_denormal(True)  # Adam's moments for dead units decay into slow numbers
    for step in range(1, checkpoints[-1] + 1):
        batch = torch.randint(len(now), (100,))
        goal = rewards[batch] + discounts[batch] * target(after[batch])
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(critic(now[batch]), goal).backward()
        optimiser.step()
        if step % 100 == 0:
            target.load_state_dict(critic.state_dict())
        if step in checkpoints:
            predictions.append(critic(asked).detach().numpy() * scale)
    torch.set_flush_denormal(False)
    return np.array(predictions)
