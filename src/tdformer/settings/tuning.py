"""Every statistical constant of the estimators. None depends on the task or the file."""

import math
from dataclasses import dataclass, replace

from tdformer.logs.limits import SIZES, Sizes


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The constants that shape an estimate were set on the benchmarks' tuning logs and seeds."""

    # How much is enough, in every test and warning
    suspect: float = 0.95  # a gap counts as bias from this level on, which only widens an interval
    reject: float = 0.999  # and is warned of from this one, since many are tested
    sure_errors: float = 3.0  # standard errors for about that level, where no t-interval is at hand
    matters: float = 0.5  # of a half-width: a smaller bias hardly lowers the coverage
    notable: float = 0.05  # a share of a value, a variance or some states that is worth a warning
    unsupported: float = 0.02  # the same, for a share that is counted and not estimated
    negligible: float = 1e-3  # a share that changes no answer
    negligible_discount: float = 1e-12  # a horizon beyond it changes no digit that is shown
    rounding: float = 1e-9  # of the largest return: what a float64 solve may get wrong
    least_examples: int = 3  # one or two may be chance
    few_groups: int = 10  # below this a t-interval of skewed returns is too narrow
    enough: int = 20  # visits or effective episodes, for a mean to be about normal
    blocks: int = 20  # of consecutive steps, about independent, where episodes are too few
    far_gap: float = 2.0  # times the largest gap that the log itself usually shows
    least_gap: float = 0.1  # in standard deviations, so that what hardly varies does not rule
    trace: float = 0.8  # errors are summed over about five steps, to judge a fit by

    # Folds and samples
    sizes: Sizes = SIZES  # how much of a log is in memory at a time
    folds: int = 5  # a held-out fit still has 80% of the log
    most_units: int = 2**14  # further groups share units, which stay independent; a power of 2
    sample_rows: int = 30_000  # in whole stretches, for the checks; more no longer moves them
    pool_rows: int = 20_000  # single rows, which reach more of the log, for centres and neighbours
    probes: int = 2000  # states or episodes; a mean over them is good to 2% of its spread
    window: int = 500  # tokens in a row when a sample is thinned; long beside a trace

    # Tables and scaling
    small_table: int = 64  # this many states make a table even if each is seen only twice
    same_state: float = 1e-4  # in standard deviations; rounding to float32 moves a state less
    endless_value: float = 1e7  # times the largest reward: only a loop at γ = 1 earns that much
    heavy_tails: float = 0.8  # a standard deviation of this many bulks is thrice a normal one
    knots: int = 33  # of a column's normal scores, about a quarter of a standard deviation apart
    unexplained_trend: float = 0.25  # of a trend over steps; a fit to a Markov state leaves less

    # The pretrained model
    context_tokens: int = 15_000  # about the longest context that it was trained on
    centres: int = 935  # at most, and 1,200 with the softer head; errors have levelled off there
    rough_centres: int = 200  # for held-out values, which only check and guide
    leading_centres: int = 64  # are spread over the whole log, and near to most states
    final_decays: tuple[float, ...] = (
        0.1,
        1.0,
        10.0,
    )  # times its own, for held-out errors to judge
    softness: float = 0.6  # the power of the first head's column weights that an added head has
    softer_reach: float = 0.7  # its distances, over the first head's
    softer_keys: float = 0.4  # of the first head's
    tail_rounds: int = 3  # of taking the leader as the judging returns' tail; it settles by then
    most_decay: float = 1e4  # leaves little but a constant
    increment_growth: float = 1.5  # V_h − V_{h−1} may grow this much from noise, over H/2 steps

    # TD layers over a large log
    most_layers: int = 4  # cost about as much as exact sums of a sample of 30%
    layer_error: float = 2.0  # in standard errors, of values that include the rarest states'

    # Other policies
    action_centres: int = 800  # fewer than `centres`, since each policy needs sums of its own
    bandwidth: float = 0.6  # in root-mean-square distances; best on most logs
    metric_floor: float = 0.05  # what mattered little to the logging policy may matter to another
    shared_kernel: float = 0.9  # the part that ignores the action: states matter more than actions
    action_landmarks: int = 24  # enough for a Gaussian kernel on a few action columns
    decays: tuple[float, ...] = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
    decay_raises: int = 3  # tenfold each, while values leave the bounds; more leaves a constant
    bounds_slack: float = 0.1  # of their span; a sound fit overshoots less
    least_draws: int = 80_000  # of a random policy over all logged states

    # The model of the dynamics
    model_rows: int = 250_000  # training sees each of this many only twice
    model_leads: float = 250_000  # rows, up to which TD only checks the model, on its sample
    few_values: int = 8  # a column with no more is a flag or a level, and has no values between
    forgetful: float = 0.3  # a column that loses more than this in a step is not seen as a change
    screened_from: int = 50  # columns; the networks themselves see past fewer idle ones
    link_errors: float = 4.5  # standard errors; chance passes that for 1% of 400 columns
    least_lag: float = 0.15  # as a correlation of the last action with errors; less is not worth it
    tie: float = 3e-3  # of the largest principal variance: a direction that only repeats others
    limit_odds: float = 4.0  # terminations for each step that goes on beyond a limit, at least
    least_endings: float = 0.15  # terminations for each other step, in training
    checked_rows: int = 12_000  # of a large log, on which its model's errors are weighed
    model_draws: int = 8  # of its next state, at most, against which a real one is set

    # Networks
    network_width: int = 64  # enough for a few columns
    wide_from: int = 300_000  # predicted cells, which pay for twice that width
    network_depth: int = 3  # two extrapolate worse, and four no better
    least_error: float = 0.01  # in standard deviations; a column that exact gets no more effort
    # Steps are added up over the members.
    training: tuple[int, int] = (2000, 16_000)  # for the smallest and the largest logs, at most
    rows_per_step: int = 4  # each further step takes this many more transitions
    short_training: int = 3000  # at most, for networks whose errors do not compound
    trial: int = 600  # show whether a large log's model needs the action before
    few_members: int = 2  # for a large log; in the same time, five are less accurate
    replayed_steps: int = 10  # after which a large log's model is judged too
    relearning: float = 0.25  # a held-out loss this much above the earlier one: train in full
    batch_rows: int = 256  # its products then cost about as much as the optimiser's
    learning_rate: float = 0.01  # twice that fits no better, and four times diverges
    weight_decay: float = 0.03  # smooths the networks away from the log; 0.1 blurs the fit
    basis_steps: int = 50  # between eigendecompositions, which then take a tenth of the time
    check_steps: int = 25  # a small log is overfitted within a few of these
    patience: int = 3  # checks, at least, in which the held-out loss must fall by `least_gain`
    least_gain: float = 0.01  # about that share of the error

    # Rollouts
    rollout_work: float = 5e8  # steps times weights, for one policy: under a second
    rollouts: tuple[int, int] = (300, 6000)  # the least and the most
    longest_rollout: int = 3000  # settles γ up to 0.998
    last_discount: float = 0.02  # the rest of a return is that step's reward, kept up
    range_margin: float = 0.25  # of a column's logged range: so far out, the model knows nothing
    imagined_tokens: int = 6000  # that join the context; several for each centre
    imagined_window: int = 40  # in a row; long beside their trace
    imagined_trace: float = 0.9  # they follow the policy, so a trace is sound
    ratio_decay: float = 1.0  # at least, for the visit ratios, which few rollouts make noisy
    usual_disagreement: float = 0.99  # the quantile of the members', on logged transitions

    # Bias, and the choice of an estimator
    price: float = 1.3  # times narrower, for an estimator that assumes more to answer
    unbalanced: float = 0.05  # of the typical error under the weights, which a fit may miss
    persistent: float = 1.1  # times their persistence from step to step, as a further share
    peak: float = 2.5  # times the trend of TD's errors toward the policy's action
    rollout_shape: float = 0.1  # of a tail's distance from the mean, which rollouts may get wrong
    matching_episodes: float = 0.1  # the share of a log that is enough to stand for a policy
    unlike_logger: float = 1.0  # nats or deviations beyond the log's rarest actions: uncovered

    # Improvement. Stored policies act by `neighbours` and the last two, and by `least_examples`.
    neighbours: int = 64  # an action with a chance of 5% is among them 96% of the time
    table_rounds: int = 20  # exact policy iteration ends long before
    kernel_rounds: int = 4  # later rounds chase the fit's errors
    caution: float = 2.0  # standard errors off a table's action values, against lucky ones
    candidate_actions: int = 16  # continuous ones, from the nearest states only
    averaged_actions: int = 6  # the best of those; the very best is extreme, where models fail

    # States that the log never goes on from
    stitch_neighbours: int = 10  # a cut-off carries on along this many runs, to average them
    edge: float = 0.005  # this share of the log, at either end of a column, is its edge
    least_far_gap: float = 0.5  # in standard deviations; a kernel interpolates over less

    # Warnings
    history_components: tuple[int, int] = (12, 6)  # of the last move and the state: 84 features
    late_share: float = 0.03  # of an outcome's variance; misfit on Markov logs leaves half of that
    few_dominant_units: float = 2.5  # one or two episodes carry the variance
    poor_fit: float = -0.25  # R²; noise alone takes sound values a little below 0
    overshoot: float = 0.01  # of the bounds' span: an estimate this far out is moved in
    wild_slack: float = 0.5  # of the bounds' span: a state value this far out is wild
    wild_reach: float = 10.0  # times the values' span, on a side that the rewards do not bound
    outgrown: float = 0.2  # fresh episodes of the same kind can put a tenth far from the centres
    unique_rows: int = 100  # a log this long does not recur by chance
    mostly_distinct: float = 0.9  # of stretches, for a repeat among them to mean something
    telling_rows: int = 4  # shorter episodes of round numbers recur by chance
    copies_over_chance: int = 10  # copies for each two episodes that only end alike
    most_copies: int = 4  # on average; more, and the task has just a few different episodes

    # Layer-by-layer methods
    attended_tokens: int = 3000  # a layer holds a matrix of this many squared
    thought_features: tuple[int, int] = (20, 120)  # the prompt is three times as high
    deepest: int = 5000  # by default, to bound the time
    bandwidth_neighbour: int = 5  # attention reaches about this many states
    # The bandwidth of each method, in distances to that neighbour. Backups compound their blur.
    reach: tuple[tuple[str, float], ...] = (("softmax", 1), ("softmax-backup", 0.4), ("kernel", 3))

    # The logging policy's advantages
    advantage_trace: float = 0.98  # one step's error is mostly V's own, where a step changes little
    advantage_centres: int = 400  # for the usual action, which the departures only need roughly
    advantage_features: int = 600  # in all; an action's effect varies less than the value does
    advantage_decays: tuple[float, ...] = (0.1, 1.0, 10.0, 100.0, 1e3, 1e4)
    advantage_stiffness: float = 10.0  # a peak's sharpness varies less over states than its place
    median_steps: int = 2  # of reweighting; more move it little


TUNING = Tuning()
# For a first look: a short training, and less of all that would then take most of the time.
QUICK = replace(
    TUNING,
    model_leads=math.inf,
    training=(2000, 3200),
    short_training=1000,
    least_draws=20_000,
    rollouts=(200, 6000),
    rollout_work=2e8,
    last_discount=0.05,
    centres=400,
    action_centres=500,
    checked_rows=8000,
)
