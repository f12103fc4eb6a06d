"""The agent's constants are the same for every task. None has the units of a state or a reward."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AgentTuning:
    """They were set on CartPole, MountainCar, Acrobot, Pendulum and LunarLander."""

    # When to fit. The cost of a fit has a limit, so each step's share of it falls.
    least_steps: int = 50  # before the first fit, and between two
    growth: float = 0.18  # of the context, between two fits
    rows: int = 8000  # the most that one fit reads
    first_fits: int = 4  # to a log that the agent starts from

    # The model
    model_keys: int = 300
    action_keys: int = 400  # in all, for the effects of actions
    model_width: float = 1.0  # the bandwidth, in root-mean-square distances between states
    sharpness: float = 0.25  # the power of the gradients' mean outer product that is the metric
    outlier: float = 1.5  # times the upper quartile of errors; a step beyond that weighs less
    margin: float = 0.1  # how far imagined states may leave a column's range, as a share of it
    ending_keys: int = 150  # terminal states, and as many others in each of three rounds
    neighbours: int = 2000  # real steps, among which an imagined one finds its like
    action_weight: float = 0.3  # of an action in that search, beside a standard deviation
    landmarks: int = 300  # visited states from which novelty is measured

    # The layers
    value_keys: int = 400
    value_width: float = 0.4
    value_decay: float = 2e-4  # for each token; less leaves V rough, and five times more blurs it
    walkers: int = 160  # imagined rollouts, side by side
    window: int = 25  # steps of each, in one round
    rounds: int = 5  # of policy iteration in a fit, and one more for each `steps_per_round`
    steps_per_round: int = 1500
    layers: int = 3  # in a round
    trace: float = 0.93
    memory: int = 2000  # with this many steps, earlier rounds weigh as much as a new one
    slip: float = 0.05  # the chance of a random action in a rollout, which leaves a safety margin
    jitter: float = 0.1  # of a rollout's start, in standard deviations

    # Exploration. The first two are for a step in a novel state, in root-mean-square rewards.
    optimism: float = 4.0  # at first; it falls with each episode
    caution: float = 0.5  # the penalty in its place, for the policy that does not explore
    patience: int = 1000  # steps that lower the optimism as much as one episode
    noise: float = 0.05  # the chance of a random action while exploring
    wobble: float = 0.2  # the noise on a continuous action then, in half-ranges

    # The policy that does not explore
    finalists: int = 3  # successive cautious plans, which compete with the one in use
    trials: int = 48  # imagined episodes for each
    longest_trial: int = 400

    # Tables
    table_steps: int = 10  # between two plans, and one more for each hundred kinds of transition
    table_layers: int = 30  # in each, going on from the last
    final_layers: int = 2000  # at most, for the policy that does not explore


TUNING = AgentTuning()
