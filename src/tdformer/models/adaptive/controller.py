"""The model's weights: small networks that set a block's heads. All columns share them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tdformer.models.adaptive.block import BLOCK_FEATURES, HEAD_FEATURES, Findings
from tdformer.models.adaptive.columns import COLUMN_FEATURES, DIRECTIONS, ENERGY, Stream

_HEADS, _HIDDEN, _LOG_FEATURES = 3, 32, 10
_MOST_COLUMNS = 96  # in a key; the others get no attention
# Bounds on the logarithms of a bandwidth and a decay, between which the solves are well posed.
_WIDEST, _STRONGEST = 2.5, 9.5


class Setting(NamedTuple):
    """A setting is what the controller chooses for one block.

    `metric` and `scales` are as in `Heads`. The `summary` is what the next block is told.
    """

    metric: Tensor
    scales: Tensor
    decays: Tensor
    trace: Tensor
    summary: Tensor


class Controller(nn.Module):
    """The controller sets each block.

    Each head attends over the columns, and its key holds each in proportion to that attention.

    The networks start at 0, beside linear paths that start as a rule: favour the columns along
    which the last values changed most, and decay by the size of their held-out errors.
    """

    def __init__(self) -> None:
        super().__init__()
        overall = _LOG_FEATURES + BLOCK_FEATURES + _HEADS * (HEAD_FEATURES + 3) + 1
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.read_log = _network(overall, _HIDDEN)
            self.read_column = _network(COLUMN_FEATURES, _HIDDEN)
            self.attend = nn.Linear(_HIDDEN, 2)
            self.share = nn.Linear(3 * _HIDDEN, _HIDDEN)
            self.weigh = _network(_HIDDEN, _HEADS)
            self.weigh_directly = nn.Linear(COLUMN_FEATURES, _HEADS, bias=False)
            self.sharpen = nn.Linear(_HIDDEN + overall, _HEADS)
            self.pool = nn.Linear(_HEADS * (COLUMN_FEATURES + 1), _HIDDEN)
            self.set = _network(_HIDDEN, 2 * _HEADS + 1)
            self.set_directly = nn.Linear(overall, 2 * _HEADS + 1)
        with torch.no_grad():
            last = self.weigh[-1], self.set[-1], self.sharpen
            for layer in (*last, self.weigh_directly, self.set_directly):
                for weight in layer.parameters():
                    weight.zero_()
            self.weigh_directly.weight[:, ENERGY] = torch.tensor([0.75, 2.0, 0.4])
            self.weigh_directly.weight[:, DIRECTIONS] = -2
            self.set_directly.weight[_HEADS:-1, _LOG_FEATURES + 1] = 1

    def forward(
        self, stream: Stream, keys: int, last: tuple[Setting, Findings] | None, is_final: bool
    ) -> Setting:
        columns = stream.columns(last and (last[0].metric.detach(), last[1].gradients))
        overall = _of_log(stream, keys, [last is None, is_final])
        if last:
            setting, findings = last
            more = [findings.overall, findings.by_head.flatten(), setting.summary]
            overall = torch.cat([overall, *more])
        like = self.set_directly.weight
        overall = nn.functional.pad(overall, (0, like.shape[1] - len(overall))).to(like)
        features = columns.features.to(like)

        log, own = self.read_log(overall), self.read_column(features)
        others = (self.attend(own).softmax(dim=0).T @ own).flatten()
        own = own + self.share(torch.cat([log, others]))
        sharpness = 2 * torch.tanh(self.sharpen(torch.cat([log, overall]))).exp()
        logits = sharpness * (self.weigh(own) + self.weigh_directly(features))
        kept = logits.softmax(dim=0).amax(dim=1).topk(min(_MOST_COLUMNS, len(logits))).indices
        shares = logits[kept].softmax(dim=0) + 1e-9
        entropy = -(shares * shares.log()).sum(dim=0, keepdim=True)
        pooled = self.pool(torch.cat([features[kept].T @ shares, entropy]).flatten())
        outputs = (self.set(log + pooled) + self.set_directly(overall)).to(columns.directions)

        # A bandwidth is in root-mean-square distances. The last head starts out broad.
        widths = outputs[:_HEADS] + outputs.new_tensor([-0.5, -0.5, 0.9])
        widths = _WIDEST * torch.tanh(widths / _WIDEST)
        decays = _STRONGEST * torch.tanh(3 * outputs[_HEADS:-1] / _STRONGEST)
        trace = torch.sigmoid(outputs[-1] + 1.7)
        scales = (shares.T.to(outputs) / 2).sqrt() / widths.exp()[:, None]
        summary = torch.cat([widths, decays / 3, entropy[0].to(outputs) - 1, 4 * trace[None] - 3.2])
        metric = columns.directions[:, kept.to(outputs.device)] * scales[0]
        return Setting(metric, scales / scales[0], decays.exp(), trace, summary.detach())


def _network(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.GELU(), nn.Linear(_HIDDEN, outputs))


def _of_log(stream: Stream, keys: int, place: list[bool]) -> Tensor:
    """Return the log's sizes over usual ones, as logarithms within the prior's range."""
    context, covariance = stream.context, stream.covariance
    discounts = context.discounts[context.is_source]
    n, terminations = len(discounts), int((discounts == 0).sum())
    cuts, reach = len(context) - n, 1 / (1 - float(discounts.mean()) + 1e-3)
    rank = float((covariance.trace().square() / covariance.square().sum()).nan_to_num(1))
    width, runs = float(stream.base.features[:, 0].sum()), terminations + cuts
    sizes = [n / 1500, keys / 200, width / 10, rank / 4, runs / 30, reach / 15]
    sizes += [(1 + terminations) / (1 + cuts), n / runs / reach]
    return covariance.new_tensor([*(math.log(x) / 2 for x in sizes), *place]).clamp(-2, 2)
