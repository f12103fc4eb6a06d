"""RL and fine-tuning learn sparse Boolean functions, but differently (arXiv 2511.17852)."""

from tdformer.studies.boolean import ablations, chains, final_reward, theory

SEEDS = (10, 1)
EXPERIMENTS = {
    "separation": theory.separation_margins,
    "tree": chains.tree,
    "final-reward": final_reward.final_reward,
    "serial": chains.serial,
    "ablations": ablations.ablations,
}
