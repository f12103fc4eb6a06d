"""A made-up ward: noisy measurements, text labels, and discharges and deaths by chance."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

import tdformer

STATE = ["severity", "marker", "unit", "diabetes"]
_UNITS = np.array(["ward", "step-down", "intensive"], dtype=object)
Policy = Callable[[np.ndarray], np.ndarray]


def _admitted(count: int, rng: np.random.Generator) -> np.ndarray:
    numbers = rng.normal(4, 1.2, count), rng.lognormal(0, 0.4, count)
    labels = rng.choice(_UNITS, count, p=[0.6, 0.3, 0.1]), rng.choice(["no", "yes"], count)
    return np.column_stack([x.astype(object) for x in (*numbers, *labels)])


def _day(states: np.ndarray, dose: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """A dose lowers the severity and raises a toxic marker, by more with diabetes."""
    (severity, marker), count = states[:, :2].T.astype(float), len(states)
    care, diabetes = (states[:, 2:3] == _UNITS).argmax(axis=1), states[:, 3] == "yes"
    severity = severity + 0.3 - 0.4 * dose - 0.12 * care + 0.4 * rng.standard_t(5, count)
    marker = (0.75 * marker + 0.2 + dose**2 * (0.1 + 0.15 * diabetes)) * rng.lognormal(
        0, 0.2, count
    )
    needed = np.digitize(severity + rng.normal(size=count), [4.5, 6])
    care = np.where(rng.random(count) < 0.4, needed, care)
    dies = rng.logistic(size=count) < 0.7 * severity + 0.8 * marker - 8.5
    leaves = ~dies & (rng.logistic(size=count) < 1.5 - 1.3 * severity)
    numbers = (x.astype(object) for x in (severity, marker))
    after = np.column_stack([*numbers, _UNITS[care], states[:, 3]])
    return after, 10.0 * leaves - 10.0 * dies - 0.1 * (1 + care), dies | leaves


def _stays(policy: Policy, count: int, rng: np.random.Generator) -> Iterator[dict[str, np.ndarray]]:
    """The columns of each day, for those who are still there."""
    states, patient, day = _admitted(count, rng), np.arange(count), 0
    while len(states):
        dose = (policy(states).cumsum(axis=1)[:, :-1] < rng.random((len(states), 1))).sum(axis=1)
        after, reward, over = _day(states, dose, rng)
        columns = {name: np.array(list(x)) for name, x in zip(STATE, states.T, strict=True)}
        columns |= {"episode": patient, "step": np.full(len(patient), day), "action": dose}
        yield columns | {"reward": reward, "terminated": over}
        states, patient, day = after[~over], patient[~over], day + 1


@dataclass(frozen=True)
class Clinic:
    """Truth is the mean return of fresh patients. Each of the three doses is taken everywhere."""

    logging: Policy
    covered: dict[str, Policy]
    uncovered: dict[str, Policy] = field(default_factory=dict)
    name = "clinic"
    gamma = 0.97

    def log(self, seed: int) -> tdformer.Trajectories:
        days = list(_stays(self.logging, 800, np.random.default_rng(seed)))
        columns = {name: np.concatenate([day[name] for day in days]) for name in days[0]}
        return tdformer.load(columns, state=STATE)

    def value(self, policy: Policy, episodes: int | None = None) -> np.ndarray:
        """The mean and its standard error. Patients are cheap, so there are always many."""

        def chances(states: np.ndarray) -> np.ndarray:
            chosen = policy(states)
            return np.eye(3)[chosen] if chosen.ndim == 1 else chosen

        returns = np.zeros(50_000 if episodes is None else 5000)
        for day in _stays(chances, len(returns), np.random.default_rng(999)):
            returns[day["episode"]] += self.gamma ** day["step"] * day["reward"]
        return np.array([returns.mean(), returns.std(ddof=1) / len(returns) ** 0.5])
