"""The classes that a stored model is made of. Their names and fields are part of its file."""

from tdformer.logs.columns.states import StateField, StateSchema
from tdformer.logs.formulas.formula import Formula, Input
from tdformer.networks.ensemble import Ensemble
from tdformer.transitions.actions import ContinuousActions, DiscreteActions
from tdformer.transitions.scaling import Scaler, Warp
from tdformer.world.learned.amounts import MeanAmounts, Payments, Scatter
from tdformer.world.learned.closed_form import Attention, Bends, ClosedForm, Scales, Walls
from tdformer.world.learned.columns import Columns, Constraints, Labels, Numbers
from tdformer.world.learned.endings import Endings, Limit
from tdformer.world.learned.inputs import Inputs, Lags
from tdformer.world.learned.model import LearnedModel
from tdformer.world.learned.moves import Moves, Noise
from tdformer.world.learned.terms import Factor, Terms

MODEL_CLASSES = (
    *(LearnedModel, StateSchema, StateField, Ensemble),
    *(Inputs, Scaler, Warp, ContinuousActions, DiscreteActions),
    *(Moves, Noise, Columns, Constraints, Labels, Numbers),
    *(ClosedForm, Scales, Bends, Attention, Walls, Lags, Formula, Input),
    *(Terms, Factor),
    *(Endings, Limit, Payments, MeanAmounts, Scatter),
)
