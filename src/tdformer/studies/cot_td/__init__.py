"""In-context TD with a chain of thought (arXiv 2605.07123)."""

from tdformer.studies.cot_td import construction, emergence, floor

SEEDS = (10, 3)
EXPERIMENTS = {
    "equivalence": construction.equivalence,
    "convergence": construction.convergence,
    "floor": floor.floor,
    "emergence": emergence.emergence,
}
