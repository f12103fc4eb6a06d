"""Softmax transformers implement in-context TD (arXiv 2605.07333)."""

from tdformer.studies.softmax_td import baseline, condition, construction, emergence, updates

SEEDS = (10, 3)
EXPERIMENTS = {
    "equivalence": construction.equivalence,
    "special-cases": construction.special_cases,
    "convergence": construction.convergence,
    "condition": condition.broken_condition,
    "neu": updates.expected_update,
    "emergence": emergence.emergence,
    "baseline": baseline.baseline,
}
