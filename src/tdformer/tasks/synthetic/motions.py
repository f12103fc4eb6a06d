"""Four families of random dynamics under a fixed, noisy policy. States are (count, width)."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator

Floats = Any  # arrays of any shape, through arithmetic that NumPy's types do not follow


def log_uniform(rng: Generator, low: float, high: float, size: Any = None) -> Any:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def random_network(rng: Generator, inputs: int, outputs: int) -> Callable[[Floats], Floats]:
    """One tanh layer, with outputs of about size 1."""
    first = rng.normal(size=(inputs, 12)) * log_uniform(rng, 0.7, 3) / inputs**0.5
    bias, second = 0.7 * rng.normal(size=12), rng.normal(size=(12, outputs)) / 2.5
    return lambda x: np.tanh(x @ first + bias) @ second


class Motion(ABC):
    """Dynamics under a policy.

    Attributes:
        lifetime: about the steps in which it does what it does.
        slow: how many of the first `shown` columns are positions, on which episodes usually end.
        endings: the chances that they never do, do at a limit, and do at random.
    """

    lifetime: float
    slow: int
    endings = (0.48, 0.43, 0.09)

    @abstractmethod
    def start(self, count: int, rng: Generator) -> Floats: ...

    @abstractmethod
    def step(self, states: Floats, rng: Generator) -> Floats: ...

    def shown(self, states: Floats) -> Floats:
        return states

    def progress(self, states: Floats) -> Floats | None:
        """A reward of its own, if it has a purpose."""
        return None


class Machine(Motion):
    """Coupled joints with springs or gravity, contacts and stops, under feedback control."""

    def __init__(self, rng: Generator) -> None:
        self.slow = k = int(rng.choice([1, 1, 1, 1, 2, 2, 2, 2, 3, 4, 6, 9]))
        self._dt = log_uniform(rng, 0.03, 0.25 if k < 4 else 0.4)
        self.lifetime = 10 / self._dt
        aim = rng.choice(["balance", "swing", "flail"], p=[0.35, 0.35, 0.3] if k < 4 else None)
        signs = rng.choice([1, 0, -1], k, p=[0.8, 0.2, 0] if aim == "swing" else [0.5, 0.25, 0.25])
        signs[0] = {"balance": -1, "swing": 1}.get(aim, signs[0])
        self._stiffness = signs * log_uniform(rng, 0.5, 2, k)
        self._turns = rng.random(k) < rng.choice([0, 0.6, 1, 1])
        self._as_angles = self._turns & (aim != "balance") & (rng.random() < 0.6)
        self._damping = log_uniform(rng, 0.003, 0.3 if k < 4 else 1.5) * log_uniform(rng, 0.5, 2, k)
        self._inertia = np.eye(k) + rng.uniform(0, 0.8) * rng.normal(size=(k, k)) / k**0.5
        self._forces = random_network(rng, 2 * k, k)
        self._coupling = log_uniform(rng, 0.04, 0.7) * min(k - 1, 3)
        contacts = int(rng.integers(1, 4)) * (rng.random() < (0.15 if k < 3 else 0.75))
        self._normals = np.eye(k, contacts) + rng.normal(size=(k, contacts)) / k**0.5
        self._floors, self._friction = (
            -rng.uniform(0, 0.6, contacts),
            rng.normal(size=(contacts, k)),
        )
        self._fall = rng.random() * self._normals.sum(axis=1)
        self._stops = np.where((rng.random(k) < 0.3) & ~self._turns, log_uniform(rng, 0.7, 3), 30)
        self._speed_limit = log_uniform(rng, 2, 10)

        motors = int(rng.integers(max(k // 2, 1), k + 1)) if k > 2 else 1
        self._drive = np.eye(motors, k) + rng.uniform(0, 0.7) * rng.normal(size=(motors, k))
        self._power = log_uniform(rng, *((1, 4) if aim == "balance" else (0.1, 1.2)))
        laws = {"balance": [-3.0, -1.5], "swing": [0.0, 4.0], "flail": [0.0, 0.0]}
        gains = np.kron(np.array(laws[aim])[:, None], np.eye(k, motors))
        self._gains = gains + log_uniform(rng, 0.1, 1.5) * rng.normal(size=gains.shape) / k**0.5
        self._catches = aim == "swing" and self._turns[0] and rng.random() < 0.5
        self._bang_bang, self._explores = rng.random() < 0.45, 0.85 * rng.random() ** 1.7 + 0.02
        self._rest = rng.normal(size=2 * k) * 0.3 * (rng.random() < 0.3)
        self._scatter = log_uniform(rng, 0.01, 0.3 if aim == "balance" else 2.5)

    def start(self, count: int, rng: Generator) -> Floats:
        return self._rest + self._scatter * rng.uniform(-1, 1, (count, 2 * self.slow))

    def step(self, states: Floats, rng: Generator) -> Floats:
        q, v = states[:, : self.slow], states[:, self.slow :]
        bent = np.where(self._turns, np.sin(q), q) if self._turns.any() else q
        felt = np.hstack([bent, v])
        push = self._push(felt, q[:, 0], rng) @ self._drive
        force = self._power * push - self._stiffness * bent
        if self._coupling:
            force += self._coupling * self._forces(felt)
            force += self._coupling / 2 * np.sin(q[:, ::-1] - q) * (v * v[:, ::-1]).clip(-3, 3)
        if len(self._floors):
            depth = (self._floors - bent @ self._normals).clip(0, 0.4)
            force += depth @ (15 * self._normals.T + 5 * self._friction) - self._fall
            force -= 3 * depth.max(axis=1, keepdims=True) * v
        v = v * np.exp(-self._dt * self._damping) + self._dt * force @ self._inertia
        v = v.clip(-self._speed_limit, self._speed_limit)
        q = q + self._dt * v
        free = self._turns | (np.abs(q) < self._stops)
        return np.hstack([np.where(free, q, np.copysign(self._stops, q)), v * free])

    def shown(self, states: Floats) -> Floats:
        if not self._as_angles.any():
            return states
        q, v = states[:, : self.slow], states[:, self.slow :]
        return np.hstack(
            [np.where(self._as_angles, np.cos(q), q), np.sin(q[:, self._as_angles]), v]
        )

    def _push(self, felt: Floats, angle: Floats, rng: Generator) -> Floats:
        wish = felt @ self._gains
        if self._catches:  # pump energy in, and hold the first joint once it is up
            lack = 2 * self._stiffness[0] * (1 + np.cos(angle)) - felt[:, self.slow] ** 2
            holding = 6 * felt[:, 0] - 3 * felt[:, self.slow]
            wish[:, 0] = np.where(np.cos(angle) < -0.85, holding, wish[:, 0] * lack)
        if self._bang_bang:
            return np.where(rng.random(wish.shape) < self._explores / 2, -1, 1) * np.sign(wish)
        return np.tanh(wish + self._explores * rng.normal(size=wish.shape))


class Body(Motion):
    """A chain of rods in a plane, with motors at its joints: on the ground, pinned, or in a fluid.

    The state is the places and then the velocities of its point masses, as complex numbers. They
    move by position-based dynamics (Müller et al., 2007).
    """

    def __init__(self, rng: Generator) -> None:
        self._home = rng.choice(["ground", "pin", "fluid"], p=[0.6, 0.28, 0.12])
        self.slow = k = int(rng.integers(3, 8) if self._home == "ground" else rng.integers(2, 4))
        self._dt, self._gravity = log_uniform(rng, 0.04, 0.12), 1.0 * (self._home != "fluid")
        self._gravity *= self._home != "pin" or rng.random() < 0.6
        self.lifetime, self._stands = 5 / self._dt, self._home == "ground" and rng.random() < 0.55
        angles = rng.normal(size=k) * (0.2 if self._stands else 0.8 * (self._home == "ground"))
        self._rest = angles - np.pi / 2 * (self._stands or self._home == "pin")
        self._lengths = log_uniform(rng, 0.6, 1.6, k) * (1 if self._home == "pin" else 2 / k)
        self._lightness = log_uniform(rng, 0.5, 2, k + 1) * (
            np.arange(k + 1) + (self._home != "pin") > 0
        )
        self._ends = np.eye(k, k + 1, 1) - np.eye(k, k + 1)
        self._yield = self._ends * self._lightness / (np.abs(self._ends) @ self._lightness)[:, None]
        self._spring = log_uniform(rng, 0.1, 3) * (self._home == "ground") / k
        self._damping, self._grip = log_uniform(rng, 0.02, 0.6) / k**2, rng.uniform(0.3, 1)
        self._power = log_uniform(rng, 0.5, 5) / k * (np.arange(k) + (self._home == "pin") > 0)
        self._gains = rng.normal(size=(2 * k, k)) * log_uniform(rng, 0.1, 1) / k**0.5
        self._noise, self._scatter = log_uniform(rng, 0.1, 1), log_uniform(rng, 0.01, 0.3)
        self.endings = (0.1, 0.9, 0) if self._stands else (0.8, 0.2, 0)
        self._pay, self._runs = log_uniform(rng, 0.5, 5), rng.random() < 0.75

    def start(self, count: int, rng: Generator) -> Floats:
        angles = self._rest + self._scatter * rng.normal(size=(count, self.slow))
        places = np.pad((self._lengths * np.exp(1j * angles)).cumsum(axis=1), ((0, 0), (1, 0)))
        places -= 1j * (places.imag.min(axis=1, keepdims=True) - 0.03) * (self._home == "ground")
        return np.hstack([places, 0 * places]).view(float)

    def step(self, states: Floats, rng: Generator) -> Floats:
        places, speeds, rods, bends, turning = self._parts(states)
        wish = np.hstack([bends, turning / 3]) @ self._gains
        torques = self._power * np.tanh(wish + self._noise * rng.normal(size=wish.shape))
        beyond = (bends - bends.clip(-1.2, 1.2)) * (self._home != "pin") * 4 / self.slow
        torques -= (self._spring * bends + beyond + self._damping * turning) * (self._power > 0)
        torques[:, :-1] -= torques[:, 1:].copy()
        forces = 1j * rods * torques / self._lengths @ self._ends
        if self._home == "fluid":  # it resists motion across a rod
            across = (speeds @ np.abs(self._ends).T * rods.conj()).imag
            forces -= 1j * rods * across / 2 @ np.abs(self._ends)
        pull = forces * self._lightness - 1j * self._gravity * (self._lightness > 0)
        moved = places + self._dt * (speeds + self._dt * pull)
        for _ in range(2):
            spans = moved @ self._ends.T
            moved -= (spans - spans * (self._lengths / np.abs(spans))) @ self._yield
            if self._home == "ground":
                slid = self._grip * (moved.real - places.real)
                moved -= (moved.imag < 0) * (slid + 1j * moved.imag)
        velocities = ((moved - places) / self._dt).view(float).clip(-6, 6)
        return np.hstack([moved.view(float), velocities])

    def shown(self, states: Floats) -> Floats:
        places, speeds, rods, bends, turning = self._parts(states)
        if self._home == "pin":
            return np.hstack([places[:, -1:].view(float), np.cos(bends), np.sin(bends), turning])
        height = places[:, :1].imag if self._home == "ground" else rods[:, :0].imag
        return np.hstack([height, bends, speeds[:, :1].view(float), turning])

    def progress(self, states: Floats) -> Floats | None:
        runs = self._runs and self._home != "pin"
        return self._pay * states[:, 2 * self.slow + 2] if runs else None

    def _parts(self, states: Floats) -> tuple[Floats, ...]:
        """With each rod's direction, its angle to the rod before, and that angle's speed."""
        places, speeds = np.split(np.ascontiguousarray(states).view(complex), 2, axis=1)
        rods = places @ self._ends.T / self._lengths
        turned, spins = rods * np.exp(-1j * self._rest), (speeds @ self._ends.T * rods.conj()).imag
        turned[:, 1:] *= turned[:, :-1].conj()
        return places, speeds, rods, np.angle(turned), np.diff(spins / self._lengths, prepend=0)


class Errand(Motion):
    """A hand goes to a thing, takes hold and brings it to a place. It can slip.

    The state is the hand, the thing, the place, the hand's velocity, and the grip.
    """

    endings = (0.9, 0.08, 0.02)

    def __init__(self, rng: Generator) -> None:
        k = self._k = int(rng.integers(2, 4))
        self.slow, self._speed = 2 * k, log_uniform(rng, 0.02, 0.12)
        self.lifetime = 4 / self._speed
        self._places = rng.normal(size=3 * k) * 0.6
        self._scatter = np.repeat(log_uniform(rng, 0.05, 0.5, 3) * (rng.random(3) < 0.75), k)
        self._noise, self._lag = log_uniform(rng, 0.08, 0.8), rng.uniform(0, 0.7)
        self._gain, self._reach = log_uniform(rng, 2, 12), log_uniform(rng, 0.08, 0.3)
        self._grasp, self._slip = log_uniform(rng, 0.1, 1), log_uniform(rng, 0.0005, 0.03)
        self._rail = np.ones(k) if rng.random() < 0.6 else np.eye(k)[0]
        self._detour, self._pay = rng.normal(size=k) * 0.3, log_uniform(rng, 0.3, 8, 4)
        self._margin, self._shows_speed = log_uniform(rng, 0.15, 0.8), rng.random() < 0.3

    def start(self, count: int, rng: Generator) -> Floats:
        places = self._places + self._scatter * rng.uniform(-1, 1, (count, 3 * self._k))
        return np.pad(places, ((0, 0), (0, self._k + 1)))

    def step(self, states: Floats, rng: Generator) -> Floats:
        hand, thing, place, velocity, grip = self._parts(states)
        gap = _length(thing - hand)
        holds = (grip > 0.6) & (gap < 2 * self._reach)
        approach = thing - hand + self._detour * np.minimum(gap, 1) * (gap > 0.5)
        wish = (self._gain * np.where(holds, (place - thing) * self._rail, approach)).clip(-1, 1)
        wish += self._noise * rng.normal(size=wish.shape)
        velocity = self._lag * velocity + (1 - self._lag) * self._speed * wish
        grip = grip + self._grasp * ((holds | (gap < self._reach)) - grip)
        slips = holds & (rng.random(grip.shape) < self._slip)
        thing = thing + (holds * velocity + 0.3 * slips * wish) * self._rail
        return np.hstack([hand + velocity, thing, place, velocity, grip * ~slips])

    def shown(self, states: Floats) -> Floats:
        return states if self._shows_speed else np.delete(states, np.s_[3 * self._k : -1], axis=1)

    def progress(self, states: Floats) -> Floats:
        hand, thing, place, _, grip = self._parts(states)
        left = _length((place - thing) * self._rail)
        near, there = (1 / (1 + (x / self._margin) ** 2) for x in (_length(thing - hand), left))
        terms = np.hstack([0.3 * near, 0.3 * grip, near * there, left < self._reach])
        paid: Floats = terms @ self._pay
        return paid

    def _parts(self, states: Floats) -> list[Floats]:
        return np.split(states, self._k * np.arange(1, 5), axis=1)


class Drift(Motion):
    """A noisy, rotating, nonlinear autoregression, whose level its last column's label shifts."""

    def __init__(self, rng: Generator) -> None:
        self.slow = k = round(log_uniform(rng, 0.8, 24))
        rates = np.minimum(log_uniform(rng, 0.01, 1) * log_uniform(rng, 0.4, 2.5, k), 1)
        spin = rng.normal(size=(k, k)) * log_uniform(rng, 0.01, 0.3) / k**0.5
        turn = np.linalg.solve(np.eye(k) - spin + spin.T, np.eye(k) + spin - spin.T)  # orthogonal
        self._keep = (turn if rng.random() < 0.6 else np.eye(k)) * (1 - rates)
        self._noise = (rates * (2 - rates)) ** 0.5 * (
            1 if rng.random() < 0.35 else rng.random() ** 2
        )
        self._pull, self._bend = random_network(rng, k, k), rates * rng.choice([0, 1, 2, 3])
        labels = int(rng.choice([1, 1, 2, 3, 6]))
        self._levels = rates * rng.normal(size=(labels, k)) * rng.random()
        self._switch = log_uniform(rng, 0.002, 0.5) * (rng.random() < 0.6)
        self._rest, self.lifetime = rng.normal(size=k) * rng.choice([0, 1]), 4 / rates.mean() + 15
        self._scatter = rng.choice([0.1, 1, 1])

    def start(self, count: int, rng: Generator) -> Floats:
        numbers = self._rest + self._scatter * rng.normal(size=(count, self.slow))
        return np.c_[numbers, rng.integers(len(self._levels), size=count)]

    def step(self, states: Floats, rng: Generator) -> Floats:
        x, label = states[:, :-1], states[:, -1].astype(int)
        moved = x @ self._keep + self._levels[label] + self._noise * rng.normal(size=x.shape)
        moved += self._bend * self._pull(x) if self._bend.any() else 0
        drawn = rng.integers(len(self._levels), size=len(x))
        return np.c_[moved, np.where(rng.random(len(x)) < self._switch, drawn, label)]

    def shown(self, states: Floats) -> Floats:
        labels = np.arange(len(self._levels) * (len(self._levels) > 1))
        return np.hstack([states[:, :-1], states[:, -1:] == labels])


def _length(vectors: Floats) -> Floats:
    lengths: Floats = np.einsum("ij,ij->i", vectors, vectors)[:, None] ** 0.5
    return lengths
