"""Rolling some policies out in a fit's model, for their values."""

from collections.abc import Iterator, Sequence

from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.fit.timeline import Timeline
from tdformer.evaluation.imagining.recording import Recorder, UnansweredError
from tdformer.evaluation.imagining.returns import Imagined, Ledger
from tdformer.evaluation.imagining.runs import Blocks, Runs
from tdformer.policies.targets import Target
from tdformer.settings.thresholds import FAR_GAP
from tdformer.support.progress import working
from tdformer.transitions.log import Log
from tdformer.transitions.totals import episode_worth

_RUNS_AT_ONCE = 8192  # a step's overhead is then spread thin, and its arrays stay in the cache
_CELLS_AT_ONCE = 36_000_000  # that are recorded, which bounds their memory
_OTHER_CELLS = 8  # in a row of a record, beside its state and action
_STARTS_STREAM = 10


def imagine(fit: Fit, targets: Sequence[Target]) -> list[Imagined | UnansweredError]:
    """Return what comes of each policy's rollouts, or why nothing does."""
    settings, starts = fit.settings, fit.process.starts_like(fit.start_states)
    timeline = Timeline.of(settings)
    order = settings.rng(_STARTS_STREAM).permutation(len(starts))
    recorder = Recorder(
        model=fit.process.as_reenacted(fit.process.drawing_model),
        starts=starts,
        blank_action=fit.log.sample.actions[0],
        most_runs=len(_blocks(fit, timeline, policy_work=0).runs(order)),
        settings=settings,
    )
    strange = FAR_GAP * fit.process.held_out_steps.usual_disagreement
    blocks = [_blocks(fit, timeline, target.work) for target in targets]
    runs = [each.runs(order) for each in blocks]
    found: list[Imagined | UnansweredError] = []
    with working("Rolling the policies out", settings.progress):
        for part in together(runs, fit.log):
            records = recorder.record(targets[part], runs[part])
            for record, own_runs, own_blocks in zip(records, runs[part], blocks[part], strict=True):
                if isinstance(record, UnansweredError):
                    found.append(record)
                else:
                    ledger = Ledger(record, own_runs, own_blocks, settings)
                    found.append(ledger.imagined(strange, fit.log.schema.width))
    return found


def together(every: Sequence[Runs], log: Log) -> Iterator[slice]:
    """Yield the policies that are rolled out together, as slices."""
    cells_per_step = len(log.schema.names) + log.sample.actions[0].numel() + _OTHER_CELLS
    first = 0
    for stop in range(1, len(every) + 1):
        with_next = every[first : stop + 1]
        runs = sum(map(len, with_next))
        cells = cells_per_step * sum(int(x.lifetime.sum()) for x in with_next)
        if stop == len(every) or runs > _RUNS_AT_ONCE or cells > _CELLS_AT_ONCE:
            yield slice(first, stop)
            first = stop


def _blocks(fit: Fit, timeline: Timeline, policy_work: int) -> Blocks:
    """Return as many blocks as a fixed amount of work allows."""
    settings, model = fit.settings, fit.process.model
    steps = episode_worth(fit.log.totals, settings.gamma, settings.stages)
    work_of_a_run = steps * (policy_work + model.work)
    least, most = settings.tuning.rollouts
    runs = min(max(settings.tuning.rollout_work / work_of_a_run, least), most)
    return Blocks.of_about(runs, model.members, timeline)
