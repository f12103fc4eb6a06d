"""Thresholds that several parts share. None depends on the task or the file.

Each has one meaning. A constant that only one file needs stands in that file.
"""

# Levels of tests

# The level from which a gap counts as bias. That only widens an interval, so it can be lenient.
SUSPECT = 0.95
# The level from which a finding is warned of or acted on. It is strict, since many tests are made.
REJECT = 0.999
# The standard errors for a test at about the level `REJECT`, where no t-interval is at hand.
SURE_ERRORS = 3.0

# Sizes of effects

# A bias below this share of the sampling noise hardly lowers an interval's coverage.
MATTERS = 0.5
# An estimated share of a value, of a variance or of the states is worth acting on above this.
NOTABLE = 0.05
# A share that is counted is worth a warning above this. It has less noise than an estimated one.
UNSUPPORTED = 0.02
# A share below this changes no answer.
NEGLIGIBLE = 1e-3
# Steps whose discount is below this change no digit that is shown.
NEGLIGIBLE_DISCOUNT = 1e-12
# The relative error that rounding may leave in a float64 sum or solve.
ROUNDING = 1e-9
# An estimate may pass the possible values by this share of their span, and is then moved in.
OVERSHOOT = 0.01
# An estimator that assumes more answers only if its interval is this many times narrower.
PRICE = 1.3

# How much data is enough

# What the log shows fewer times than this may be chance.
LEAST_EXAMPLES = 3
# With fewer independent units than this, a t-interval of skewed returns is too narrow.
FEW_GROUPS = 10
# The observations that it takes for their mean to be about normal.
ENOUGH = 20
# The states or episodes on which a fit is probed. Their mean is good to 2% of their spread.
PROBES = 2000
# In steps. Estimated weights seldom reach the end of a longer episode.
LONG_EPISODE = 20

# Folds and samples

# The folds for holding out. A fit without one of them still has 80% of the log.
FOLDS = 5
# The most independent units that are kept apart, a power of 2. Further groups share units.
MOST_UNITS = 2**14
# Where episodes are too few, the steps are cut into this many blocks, which are about independent.
BLOCKS = 20
# A sample is thinned in windows of this many consecutive tokens, which is long beside a trace.
WINDOW = 500
# The longest context for the pretrained model, about the longest that it was trained on.
CONTEXT_TOKENS = 15_000

# States and distances

# Up to this many distinct states may be a table, even if each is seen only twice.
SMALL_TABLE = 64
# A kernel's bandwidth where none is learned, in root-mean-square distances between its states.
BANDWIDTH = 0.6
# A point is unlike the log if its gap is this many times the largest that the log usually has.
FAR_GAP = 2.0
# The floor of a spread that is divided by, in standard deviations. What hardly varies cannot rule.
LEAST_GAP = 0.1
# This share of the log, at either end of a column, is the edge of what it covers.
EDGE = 0.005

# Errors and rollouts

# The decay of the trace by which a fit is judged. It sums errors over about five steps.
TRACE = 0.8
# The floor of a prediction's error, in standard deviations. A column that exact gets no more work.
LEAST_ERROR = 0.01
# The most steps of a rollout, which settles a discount of up to 0.998.
LONGEST_ROLLOUT = 3000

# Logs that are added twice

# A log of more rows than this does not recur by chance.
UNIQUE_ROWS = 100
# A repeated stretch is a sign of copying only if this share of the log's stretches are distinct.
MOSTLY_DISTINCT = 0.9
