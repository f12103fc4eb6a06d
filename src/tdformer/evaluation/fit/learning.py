"""What an evaluator has learned by training. That takes long, so it is shared and stored."""

from dataclasses import dataclass, field

from tdformer.evaluation.fit.propensities import FittedLogger
from tdformer.logs.columns.states import StateSchema
from tdformer.networks.ensemble import Ensemble
from tdformer.networks.training import Trainer
from tdformer.settings.arguments import Settings
from tdformer.support.devices import CPU, moved
from tdformer.world.learned.model import LearnedModel

FOR_MEMORY = "memory: "  # the prefix of all that is learned for policies with memory
LOGGER = "logging policy"


@dataclass(frozen=True, eq=False, kw_only=True)
class Learning:
    """Learning has an entry for each form of a log's states, as with clocks or for memory.

    None of it depends on the discount, so fits with different ones share it.

    Attributes:
        earlier: networks to start from, by their names after any prefix.
        new_share: the share of the rows that those have not seen.
    """

    models: dict[str, LearnedModel] = field(default_factory=dict)
    loggers: dict[str, FittedLogger] = field(default_factory=dict)
    earlier: dict[str, Ensemble] = field(default_factory=dict)
    new_share: float = 0.0

    @staticmethod
    def key(prefix: str, schema: StateSchema) -> str:
        return f"{prefix}clocks {list(schema.clocks)}"

    def trainer(self, prefix: str, settings: Settings) -> Trainer:
        earlier = {
            name.removeprefix(prefix): network
            for name, network in self.earlier.items()
            if name.startswith(prefix)
        }
        return Trainer(
            seed=settings.seed,
            device=settings.device,
            progress=settings.progress,
            earlier=earlier,
            new_share=self.new_share,
        )

    def trained(self) -> dict[str, Ensemble]:
        """Return the networks of the models and loggers, on the CPU."""
        networks: dict[str, Ensemble] = {}
        for key, model in self.models.items():
            networks |= {_prefix(key) + name: x for name, x in model.networks.items()}
        for key, logger in self.loggers.items():
            networks[_prefix(key) + LOGGER] = logger.network
        return {name: moved(network, CPU) for name, network in networks.items()}

    def continued(self, new_share: float) -> "Learning":
        """Return the learning for a log that has grown by that share of its rows."""
        return Learning(earlier=self.earlier | self.trained(), new_share=new_share)


def _prefix(key: str) -> str:
    return FOR_MEMORY if key.startswith(FOR_MEMORY) else ""
