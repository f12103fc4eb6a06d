"""The agent's model of its task: attention over the steps that it has seen, with no gradient step.

`fitting` makes the mean `dynamics` from a sample of steps. `model` adds noise to those, and puts
them behind `reset` and `step`.
"""
