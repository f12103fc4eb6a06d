"""One kernel-attention transformer across MetaWorld domains (arXiv 2605.09727)."""

from tdformer.studies.cross_domain import step_sizes, synthetic, temperature, transfer, weights

SEEDS = (5, 1)
EXPERIMENTS = {
    "transfer": transfer.transfer,
    "step-sizes": step_sizes.step_sizes,
    "weights": weights.free_weights,
    "temperature": temperature.temperature,
    "synthetic": synthetic.synthetic,
}
