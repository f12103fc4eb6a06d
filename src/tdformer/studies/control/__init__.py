"""Control in context, which the papers leave open. Every claim here is our own."""

from tdformer.studies.control import comparison, construction, emergence, exploration, sink

SEEDS = (3, 1)
EXPERIMENTS = {
    "equivalence": construction.equivalence,
    "convergence": construction.convergence,
    "exploration": exploration.exploration,
    "emergence": emergence.emergence,
    "sink": sink.learned_sink,
    "comparison": comparison.comparison,
}
