"""Less work for each study than `--quick` does.

Every experiment still runs. The runs behind a claim that must hold in a test stay as they are.
"""

import copy
from dataclasses import replace
from functools import cache

import mujoco

from tdformer.pretraining import streams
from tdformer.reasoning import PARITY, PolicyGradient, Supervised
from tdformer.studies.boolean import conditions
from tdformer.studies.control import emergence as control_emergence
from tdformer.studies.cross_domain import domains, temperature, transfer, weights
from tdformer.studies.experiments import Setup
from tdformer.studies.softmax_td import emergence as softmax_emergence
from tdformer.studies.softmax_td import updates
from tdformer.tasks import rollouts

FEW_STEPS = 3


def shorten_pretraining(monkeypatch, unless):
    """`unless` takes a model, its source of tasks and its recipe."""
    pretrained = Setup.pretrained

    def briefly(setup, model, source, recipe, measure=None):
        with monkeypatch.context() as patch:
            if not unless(model, source, recipe):
                recipe = replace(recipe, steps=FEW_STEPS)
                patch.setattr(streams, "_TRANSITIONS_PER_CALL", 2000)
            return pretrained(setup, model, source, recipe, measure)

    monkeypatch.setattr(Setup, "pretrained", briefly)


def shorten_episodes(monkeypatch):
    """Shorten MetaWorld's episodes, and the rollouts that give its true values.

    Each scene is also compiled only once.
    """
    for module in (domains, temperature):
        monkeypatch.setattr(module, "EPISODE", 20)
    monkeypatch.setattr(rollouts, "_NEGLIGIBLE", 0.6)
    compiled = cache(mujoco.MjModel.from_xml_path)
    monkeypatch.setattr(mujoco.MjModel, "from_xml_path", lambda path: copy.copy(compiled(path)))


def softmax_td(monkeypatch):
    usual = softmax_emergence._SETTINGS["3 layers"]

    def is_as_in_the_paper(model, source, recipe):
        return source is usual.chains and model.masked and model.layers == usual.layers

    shorten_pretraining(monkeypatch, unless=is_as_in_the_paper)
    neu = updates._neu
    monkeypatch.setattr(updates, "_neu", lambda model, depth, *on: neu(model, min(depth, 8), *on))


def cot_td(monkeypatch):
    shorten_pretraining(monkeypatch, unless=lambda model, *_: model.masked)


def cross_domain(monkeypatch):
    for module in (domains, temperature, transfer, weights):
        monkeypatch.setattr(module, "DOMAINS", ("pick-place", "plate-slide", "button-press"))
    shorten_episodes(monkeypatch)
    recipe = domains.recipe
    monkeypatch.setattr(domains, "recipe", lambda setup: replace(recipe(setup), steps=FEW_STEPS))
    monkeypatch.setattr(temperature, "_DEPTHS", [4, 8, 16])


def boolean(monkeypatch):
    run = conditions._run
    in_full = (
        conditions.Condition(PARITY, PolicyGradient()),
        conditions.Condition(PARITY, Supervised(loss_filter=True), conditions.K - 1, "serial"),
    )

    def on_few_samples(setup, job):
        condition, seed = job
        if condition.samples and condition not in in_full:
            condition = replace(condition, samples=256)
        return run(setup, (condition, seed))

    monkeypatch.setattr(conditions, "_run", on_few_samples)


def control(monkeypatch):
    one_setting = {"γ = 0.9": control_emergence._SETTINGS["γ = 0.9"]}
    monkeypatch.setattr(control_emergence, "_SETTINGS", one_setting)
    monkeypatch.setattr(streams, "_TRANSITIONS_PER_CALL", 2000)


SHORTENED = {
    "softmax-td": softmax_td,
    "cot-td": cot_td,
    "cross-domain": cross_domain,
    "boolean": boolean,
    "control": control,
}
