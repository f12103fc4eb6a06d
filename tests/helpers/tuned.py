"""`fit`, `evaluate` and `compare` with a test's own constants."""

from dataclasses import fields

import torch

from tdformer.api.evaluator import Evaluator
from tdformer.api.functions import compare_with, evaluate_with
from tdformer.logs.limits import Sizes
from tdformer.settings.arguments import Settings
from tdformer.settings.tuning import Tuning

FEW_CENTRES = {"centres": 300, "action_centres": 200}
BRIEF_TRAINING = {"training": (250, 250), "short_training": 250, "rollout_work": 0}

# It is enough for good answers on a small log of a few columns.
MODEST_WORK = {
    "centres": 160,
    "action_centres": 120,
    "rough_centres": 80,
    "least_draws": 20_000,
    "short_training": 600,
    "rollout_work": 1e8,
    "imagined_tokens": 3000,
}
# For a test of something else than accuracy, such as that two paths give the same answer.
LEAST_WORK = {
    "centres": 50,
    "action_centres": 50,
    "rough_centres": 25,
    "least_draws": 5000,
    "training": (125, 125),
    "short_training": 125,
    "rollouts": (100, 100),
    "logged_starts": 200,
    "trial_runs": 32,
    "imagined_tokens": 1000,
}


def in_pieces_of(rows, **more):
    """Under these sizes, every log is large."""
    return Sizes(small_rows=0, small_bytes=0, piece_rows=(rows, rows), **more)


class Tuned:
    def __init__(self, **constants):
        self.tuning = Tuning(**constants)

    def but(self, **changes):
        return Tuned(**vars(self.tuning) | changes)

    def evaluate(self, log, gamma, **options):
        return evaluate_with(self._settings(gamma, options), log, **options)

    def compare(self, log, gamma, policies, **options):
        return compare_with(self._settings(gamma, options), log, policies, **options)

    def fit(self, log, gamma, **options):
        return self.unprepared(log, gamma, **options)._prepared()

    def unprepared(self, log, gamma, **options):
        """Return an evaluator that has fitted nothing yet."""
        return Evaluator._of(log, self._settings(gamma, options), **options)

    def improve(self, log, gamma, **options):
        return self.unprepared(log, gamma, **options).improve()

    def _settings(self, gamma, options):
        """It takes those that are settings out of the options."""
        given = {f.name: options.pop(f.name) for f in fields(Settings) if f.name in options}
        given["device"] = torch.device(given.get("device", "cpu"))
        return Settings(gamma=gamma, tuning=self.tuning, **given)


MODEST = Tuned(**MODEST_WORK)
LEAST = Tuned(**LEAST_WORK)
