"""Every statistical constant of the estimators. None depends on the task or the file."""

from dataclasses import dataclass

from tdformer.logs.limits import SIZES, Sizes


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Those that shape an estimate were set on the benchmarks' `--tuning` logs."""

    # Folds and samples
    sizes: Sizes = SIZES  # how much of a log is in memory at a time
    folds: int = 5  # a held-out fit still has 80% of the log
    least_stretches: int = 20  # stand in for fewer groups than folds; enough for a t-interval
    most_units: int = 2**14  # further groups share units, which stay independent; a power of 2
    sample_rows: int = 30_000  # in whole stretches, for the checks; more no longer moves them
    sampled_share: float = 0.5  # of the log, at most, for a trial on the sample to save time
    pool_rows: int = 20_000  # single rows, which reach more of the log, for centres and neighbours
    sampled_episodes: int = 2000  # a mean over their starts or ends is good to 2% of its spread
    window: int = 500  # tokens in a row when a sample is thinned; long beside a trace
    checked_states: int = 2000  # enough to see whether 5% of the values are wild
    policies_at_once: int = 6  # share a pass; each adds about 70 MB
    negligible_discount: float = 1e-12  # a horizon beyond it changes no digit that is shown
    rounding: float = 1e-9  # of the largest return: what a float64 solve may get wrong

    # Tables
    small_table: int = 64  # this many states make a table even if each is seen only twice
    visits_per_state: int = 20  # above this mean, counting beats smoothing
    largest_grid: int = 20_000  # rounded measurements recur too, in a log that is long enough
    same_state: float = 1e-4  # in standard deviations; rounding to float32 moves a state less
    endless_value: float = 1e7  # times the largest reward: only a loop at γ = 1 earns that much

    # Scaling
    bulk: float = 0.95  # of a column's distinct values; the shortest range with them is its scale
    heavy_tails: float = 0.8  # a standard deviation of this many ranges is thrice a normal one
    knots: int = 33  # of its normal scores, about a quarter of a standard deviation apart

    # The pretrained model
    context_tokens: int = 15_000  # about the longest context that it was trained on
    centres: int = 935  # at most, and 1,200 with the softer head; errors have levelled off there
    final_decays: tuple[float, ...] = (
        0.1,
        1.0,
        10.0,
    )  # times its own, for held-out errors to judge
    decay_gain: float = 3.0  # standard errors by which another must win; its own is usually right
    softness: float = 0.6  # the power of the first head's column weights that an added head has
    softer_reach: float = 0.7  # its distances, over the first head's
    softer_keys: float = 0.4  # of the first head's
    target_trace: float = 0.8  # of the returns that judge; one-step errors favour smooth values
    tail_rounds: int = 3  # of taking the leader as those returns' tail; it settles by then
    most_decay: float = 1e4  # leaves little but a constant
    increment_growth: float = 1.5  # V_h − V_{h−1} may grow this much from noise, over H/2 steps
    increment_floor: float = 1e-3  # of the first increment; growth below that changes no value

    # Sums in float32
    float32_rows: int = 200_000  # below this the probe costs more than float32 saves
    probe_tokens: int = 8000  # several for each centre
    leading_centres: int = 64  # span most of what the others share; more gain nothing
    float32_error: float = 1e-3  # of the values' spread: far below their statistical error

    # Other policies
    rough_centres: int = 200  # for the logging policy's values, which only guide the metric
    action_centres: int = 800  # fewer than `centres`, since each policy needs sums of its own
    bandwidth: float = 0.6  # in root-mean-square distances; best on most logs
    metric_floor: float = 0.05  # what mattered little to the logging policy may matter to another
    shared_kernel: float = 0.9  # the part that ignores the action: states matter more than actions
    action_spacing: float = 0.1  # the weight of actions when centres are spread out
    action_landmarks: int = 24  # enough for a Gaussian kernel on a few action columns
    action_decays: tuple[float, ...] = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
    decay_folds: int = 2  # one backup is far less noisy than a return, so two folds decide
    decay_raises: int = 3  # tenfold each, while values leave the bounds; more leaves a constant
    bounds_slack: float = 0.1  # of their span; a sound fit overshoots less
    least_draws: int = 80_000  # of a random policy over all logged states; their noise averages out
    kept_draws: int = 2  # of continuous actions, to measure coverage with
    randomness_probe: int = 200  # states asked twice; shows a policy that explores in 2% of steps
    bias_of_distance: float = 0.03  # smoothing pulls a value toward the logging policy's
    bias_of_spread: float = 0.02  # of the state values: what the features miss anyway

    # The model of the dynamics
    model_rows: int = 250_000  # training sees each of this many only twice
    model_cells: int = 2**23  # bounds their memory when states are wide
    few_values: int = 8  # a column with no more is a flag or a level, and has no values between
    forgetful: float = 0.3  # a column that loses more than this in a step is not seen as a change
    screened_from: int = 50  # columns; the networks themselves see past fewer idle ones
    link_errors: float = 4.5  # standard errors; chance passes that for 1% of 400 columns
    least_lag: float = 0.15  # as a correlation of the last action with errors; less is not worth it
    tie: float = 3e-3  # of the largest principal variance: a direction that only repeats others
    network_width: int = 64  # enough for a few columns
    wide_from: int = 300_000  # predicted cells, which pay for twice that width
    network_depth: int = 3  # two extrapolate worse, and four no better
    outcome_layers: tuple[int, ...] = (32, 32)  # rewards and endings are simple, given the move
    least_error: float = 0.01  # in standard deviations; a column that exact gets no more effort
    limit_odds: float = 4.0  # terminations for each step that goes on beyond a limit, at least
    least_limit: int = 3  # terminations or equal values; one or two lie at an edge by chance
    training_steps: tuple[int, int] = (400, 1400)  # for the smallest and the largest logs, at most
    rows_per_step: int = 70  # each further step takes this many more transitions
    outcome_steps: int = 500  # at most; their errors matter less, since they do not compound
    batch_rows: int = 256  # its products then cost about as much as the optimiser's
    learning_rate: float = 0.01  # twice that fits no better, and four times diverges
    weight_decay: float = 0.03  # smooths the networks away from the log; 0.1 blurs the fit
    basis_steps: int = 50  # between eigendecompositions, which then take a tenth of the time
    check_steps: int = 25  # a small log is overfitted within a few of these
    held_out_rows: int = 2048  # of each fold, at a check
    patience: int = 3  # checks, at least, in which the held-out loss must fall by `least_gain`
    least_gain: float = 0.01  # about that share of the error

    # Rollouts
    rollout_work: float = 5e8  # steps times weights, for one policy: under a second
    work_of_a_key: int = 20  # in weights: an improved policy looks for its neighbours among them
    rollouts: tuple[int, int] = (300, 6000)  # the least and the most
    longest_rollout: int = 3000  # settles γ up to 0.998
    last_discount: float = 0.01  # the rest of a return is that step's reward, kept up
    negligible_chance: float = 1e-3  # of still going on; the rollout is then dropped
    range_margin: float = 0.25  # of a column's logged range: so far out, the model knows nothing
    imagined_tokens: int = 6000  # that join the context; several for each centre
    imagined_window: int = 40  # in a row; long beside their trace
    imagined_trace: float = 0.9  # they follow the policy, so a trace is sound
    joined_tame_share: float = 0.995  # of its values; wild ones would inflate the model's errors

    # The model's errors
    ratio_decay: float = 1.0  # at least, for the visit ratios, which few rollouts make noisy
    correction_errors: float = 2.0  # standard errors, below which a correction is only noise
    bias_of_model: float = 0.02  # of the weighted size of its errors, which partly add up
    least_model_bias: float = 0.015  # of the state values' spread: for what no transition shows
    bias_of_features: float = 0.15  # of what TD's features miss at most, beyond the model
    usual_disagreement: float = 0.99  # the quantile, on logged transitions
    strange: float = 2.0  # times that: the members have learned nothing of this step

    # Smoothing over continuous actions
    peak_widths: tuple[float, ...] = (1.0, 1 / 3)  # of the usual squared distance; less is noise
    near_actions: float = 0.3  # the share of the log that shows the rewards' slope toward a peak
    peak_stretch: float = 2.5  # times the distance to the √n nearest; a fit rounds that off
    bias_of_peak: float = 0.5  # of the correction for it, whose shape is only guessed

    # Logged propensities
    least_effective: int = 20  # episodes at a step, for its weighted mean to be about normal
    least_reached: float = 0.2  # of the future: a gap is scaled up to all of it at most fivefold
    precise_enough: float = 1.35  # times the other's width, which is the price of assuming less
    refuting_gap: float = 1.7  # times what chance allows at 95%, which is the 99.9% level
    ratio_errors: float = 4.0  # standard errors off a mean of 1; the ratios are skewed
    ratio_slack: float = 0.05  # propensities that were rounded or clipped are off by this much

    # Coverage of another policy
    neighbours: int = 64  # an action with a chance of 5% is among them 96% of the time
    coverage_probes: int = 3000  # measure a share of 5% to within a tenth of it
    spacing_probes: int = 1000  # states that measure the log's usual gaps, at a high quantile
    usual_actions: float = 0.98  # this share of the log's own actions count as covered
    least_action_gap: float = 0.1  # in standard deviations, for a log whose policy never varied
    tolerated_cancelling: float = 2.5  # Σ|weight| / Σ weight that covered policies stay below
    followed: int = 3  # neighbours for each action when runs are stitched; more would blur actions
    farthest_neighbour: float = 0.25  # it counts as if its action were this much further off
    stitched_steps: int = 2000  # settles γ up to 0.996
    stitched_error: float = 1e-3  # of the largest reward; the estimate is far coarser anyway

    # Improvement. Stored policies act by `neighbours` and the last three.
    least_groups: int = 4  # each half needs two for an interval
    table_rounds: int = 20  # exact policy iteration ends long before
    kernel_rounds: int = 4  # later rounds chase the fit's errors
    least_visits: tuple[int, int] = (2, 20)  # and within these, half the commonest action's
    caution: float = 2.0  # standard errors off a table's action values, against lucky ones
    least_neighbours: int = 3  # that took a discrete action, so that its value is no extrapolation
    candidate_actions: int = 16  # continuous ones, from the nearest states only
    averaged_actions: int = 6  # the best of those; the very best is extreme, where models fail

    # Intervals. A gap between two estimates counts as bias from `suspect` on.
    suspect: float = 0.95  # two-sided; a false alarm only widens the interval
    reject: float = 0.999  # for a warning on the logging policy, which is run most often
    sure: float = 0.99  # for a warning of delayed effects, whose test has less power
    matters: float = 0.5  # of the half-width: a smaller bias hardly lowers the coverage
    lag_trace: float = 0.8  # delayed effects are looked for over about five steps

    # States that the log never goes on from
    stitch_neighbours: int = 10  # a cut-off carries on along this many runs, to average them
    most_stitches: int = 1000  # they settle the visits, or show that those never would
    least_stride: float = 0.1  # in standard deviations, so that a static column does not rule
    edge: float = 0.005  # this share of the log, at either end of a column, is its edge
    chance_exits: float = 3.0  # times as many cut-offs as chance puts at the edge are excused
    least_cut_offs: int = 10  # with fewer, that allowance would excuse them all
    least_beyond: float = 0.05  # settled processes reach this share by chance
    usual_gaps: float = 0.95  # the quantile of gaps between logged states that is still usual
    far_gap: float = 2.0  # times that: a state is unlike the log's
    least_far_reach: float = 1.0  # in bandwidths, for a query that `predict` warns of
    least_far_gap: float = 0.5  # in standard deviations; a kernel interpolates over less

    # Whether history would help
    history_trace: float = 0.9  # of the errors to explain: a hidden velocity shows over ten steps
    history_components: tuple[int, int] = (12, 6)  # of the last move and the state: 84 features
    history_ridge: float = 0.01  # of their unit variance; it only keeps the regression regular
    history_clip: float = 4.0  # standard deviations, so that no outlier explains itself
    history_prior: int = 10  # visits' worth of no effect for each pair of states, against rare ones
    blocks: int = 20  # of consecutive tokens, about independent, for a standard error
    history_block: int = 10  # the fewest tokens in a block, for its mean to be about normal
    history_errors: float = 4.0  # standard errors; blocks are not quite independent

    # Warnings
    few_groups: int = 10  # below this a t-interval of skewed returns is too narrow
    enough_to_rule_out: int = 60  # an outcome with a chance of 5% then shows in 95% of logs
    few_dominant_units: float = 2.5  # one or two episodes carry the variance
    dominant_share: float = 0.05  # of the groups; in a small log a few dominate by chance
    unsupported: float = 0.02  # of the value; tables measure it exactly, so the bar is low
    unfamiliar: float = 0.05  # of given start states; a few fall outside any sample
    uncovered: float = 0.05  # of another policy's value; the logging policy itself stays below
    wide_interval: float = 0.5  # of the range that the rewards allow
    whole_episode: float = 0.9  # of an episode's discounted future, if a policy is followed so far
    history_gain: float = 0.05  # of the variance of returns; less is not worth a wider state
    notable_bias: float = 0.05  # of the returns' spread: with many episodes any bias is significant
    poor_fit: float = -0.25  # R²; noise alone takes sound values a little below 0
    overshoot: float = 0.01  # of the bounds' span: an estimate this far out is moved in
    wild_slack: float = 0.5  # of the bounds' span: a state value this far out is wild
    wild_reach: float = 10.0  # times the values' span, on a side that the rewards do not bound
    tame_share: float = 0.95  # of state values; a sound fit may go wild in a few corners
    outgrown: float = 0.2  # fresh episodes of the same kind can put a tenth far from the centres
    unique_rows: int = 100  # a log this long does not recur by chance
    mostly_distinct: float = 0.9  # of stretches, for a repeat among them to mean something
    telling_rows: int = 4  # shorter episodes of round numbers recur by chance
    copies_over_chance: int = 10  # copies for each two episodes that only end alike
    most_copies: int = 4  # on average; more, and the task has just a few different episodes
    repeated: float = 0.02  # of stretches; chance repeats stay below that

    # Layer-by-layer methods
    attended_tokens: int = 3000  # a layer holds a matrix of this many squared
    thought_features: tuple[int, int] = (20, 120)  # the prompt is three times as high
    states_per_feature: int = 20  # with fewer, its projected backups overfit
    depth_per_step: int = 7  # a contraction then leaves a thousandth of the error
    deepest: int = 5000  # by default, to bound the time
    bandwidth_neighbour: int = 5  # attention reaches about this many states
    # The bandwidth of each method, in distances to that neighbour. Backups compound their blur.
    reach: tuple[tuple[str, float], ...] = (("softmax", 1), ("softmax-backup", 0.4), ("kernel", 3))
    still_moving: float = 0.05  # of the values' size, over the last half of the layers
    far_values: float = 0.5  # of the default's spread; the methods' smoothing explains less
    depth_error: float = 2e-3  # of the values' size: what the default depth leaves

    # The logging policy's advantages
    advantage_trace: float = 0.98  # one step's error is mostly V's own, where a step changes little
    advantage_centres: int = 400  # for the usual action, which the departures only need roughly
    advantage_features: int = 600  # in all; an action's effect varies less than the value does
    advantage_decays: tuple[float, ...] = (0.1, 1.0, 10.0, 100.0, 1e3, 1e4)
    advantage_stiffness: float = 10.0  # a peak's sharpness varies less over states than its place
    median_steps: int = 2  # of reweighting; more move it little
    advantage_cells: int = 2**22  # of the states that a result keeps for them

    # The report
    charted_returns: int = 4000  # more points would only overlap
    surprises: int = 5  # a list that gets read
    attended: int = 3  # transitions under each


TUNING = Tuning()
