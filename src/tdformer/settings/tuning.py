"""How much work an answer may take. `quick` and tests lower it."""

import math
from dataclasses import dataclass, replace

from tdformer.logs.limits import SIZES, Sizes


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """These were set on the benchmarks' tuning logs and seeds. None depends on the task."""

    # Samples
    sizes: Sizes = SIZES  # how much of a log is in memory at a time
    sample_rows: int = 30_000  # in whole stretches, for the checks; more no longer moves them
    pool_rows: int = 20_000  # single rows, which reach more of the log, for centres and neighbours
    unexplained_trend: float = 0.25  # of a trend over steps; a fit to a Markov state leaves less

    # Kernels
    centres: int = 935  # at most, and 1,200 with the softer head; errors have levelled off there
    rough_centres: int = 200  # for held-out values, which only check and guide
    action_centres: int = 800  # fewer than `centres`, since each policy needs sums of its own
    checking_centres: int = 300  # in their place, where TD only checks the model of a large log
    least_draws: int = 80_000  # of a random policy over all logged states

    # TD layers over a large log
    most_layers: int = 4  # cost about as much as exact sums of a sample of 30%
    layer_error: float = 2.0  # in standard errors, of values that include the rarest states'

    # The learned model. Its members share the steps of training.
    model_rows: int = 250_000  # training sees each of this many only a few times
    model_leads: float = 250_000  # rows, up to which TD only checks the model, on its sample
    checked_rows: int = 12_000  # of a large log, on which its model's errors are weighed
    training: tuple[int, int] = (2000, 8000)  # for the smallest and the largest logs, at most
    short_training: int = 3000  # at most, for networks whose errors do not compound

    # Rollouts
    rollout_work: float = 5e8  # steps times weights, for one policy: under a second
    rollouts: tuple[int, int] = (300, 6000)  # the least and the most
    logged_starts: int = 1000  # at most, for rollouts along the log
    trial_runs: int = 128  # of each setting in `tune`; with shared noise, more hardly move the best
    last_discount: float = 0.02  # the rest of a return is that step's reward, kept up
    longest_warm_up: int | None = None  # steps before a start that a policy with memory is shown
    imagined_tokens: int = 6000  # that join TD's context; several for each centre

    policy_updates: int = 600  # of the actor that `improve` trains through the model

    # Of the continuous actions that a greedy policy finds best; the very best is extreme
    averaged_actions: int = 6

    def pair_centres(self, rows: int) -> int:
        """Return how many centres the kernel of states and actions gets, in a log of that size."""
        only_checks = 2 * self.sample_rows < rows <= self.model_rows
        return (
            min(self.action_centres, self.checking_centres) if only_checks else self.action_centres
        )


TUNING = Tuning()
# For a first look: a short training, and less of all that would then take most of the time.
QUICK = replace(
    TUNING,
    model_leads=math.inf,
    training=(2000, 2000),
    short_training=1000,
    least_draws=20_000,
    rollouts=(200, 6000),
    rollout_work=2e8,
    logged_starts=400,
    trial_runs=64,
    last_discount=0.05,
    centres=400,
    action_centres=500,
    checking_centres=200,
    checked_rows=8000,
)
