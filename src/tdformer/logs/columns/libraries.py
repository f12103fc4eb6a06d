"""How other libraries name a log's columns. Names are `canonical`, in order of preference."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Library:
    """A log is known as a library's if it has all the `signs`, and none of the columns `unless`.

    Attributes:
        usual: for some roles, names that take the place of the usual ones.
        states: what holds the state and the next state. Either may be a nested object.
        also_key: columns that tell episodes of one id apart.
        ids_are_global: an episode keeps its id in every file.
    """

    signs: frozenset[str]
    usual: dict[str, tuple[str, ...]] = field(default_factory=dict)
    states: tuple[str, str] | None = None
    also_key: tuple[str, ...] = ()
    ids_are_global: bool = False
    unless: frozenset[str] = frozenset()


_RLLIB_ENDS: dict[str, tuple[str, ...]] = {
    "terminated": ("terminateds", "terminated"),
    "truncated": ("truncateds", "truncated"),
}
LIBRARIES = {
    "RLlib": Library(
        frozenset({"eps_id"}),
        {"episode": ("eps_id",), **_RLLIB_ENDS},
        ("obs", "new_obs"),
        also_key=("agent_index", "agent_id"),
        ids_are_global=True,
    ),
    "RLlib, without ids": Library(frozenset({"obs", "new_obs"}), _RLLIB_ENDS, ("obs", "new_obs")),
    # Its `step` is the number of steps that a row spans.
    "ReAgent": Library(
        frozenset({"mdp_id", "sequence_number"}),
        {"episode": ("mdp_id",), "step": (), "clock": ("sequence_number",)},
        ("state_features", "next_state_features"),
        ids_are_global=True,
    ),
    # Its `states` are the simulator's own.
    "robomimic": Library(frozenset({"demo", "dones"}), {"episode": ("demo",)}, ("obs", "next_obs")),
    "Vowpal Wabbit": Library(
        frozenset({"_label_cost", "_label_probability"}),
        {
            "cost": ("_label_cost",),
            "reward": (),
            "propensity": ("_label_probability",),
            "clock": (),
        },
        ("c", "next_c"),
    ),
    "RLDS, with discounts only": Library(
        frozenset({"is_last", "discount"}),
        {"terminated": ("discount",)},
        unless=frozenset({"is_terminal"}),
    ),
}
REWARDS = ("reward", "rewards", "rew", "rews", "r", "next_reward", "next_success")
COSTS = ("cost", "costs")
# TorchRL keeps these under `next`. Those beside the observation are of the step before.
TORCHRL_OUTCOMES = ("reward", "done", "terminated", "truncated")
# Flags that are 0 where an episode ends.
NEGATED_FLAGS = ("not_terminal", "not_terminals", "not_done", "not_dones", "discount")
# How RLlib's compressed and plain pickles begin, in base 64.
PACKED = ("BCJNG", "gASV", "gAWV")


def library_of(names: Iterable[str]) -> Library:
    present = set(names)
    fitting = (x for x in LIBRARIES.values() if x.signs <= present and not x.unless & present)
    return next(fitting, Library(frozenset()))
