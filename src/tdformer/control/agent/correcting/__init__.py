"""The learner that adjusts a baseline's continuous actions, as one would beside a plant.

`model` replays the agent's steps under other actions, and `imagining` rolls policies out in it.
From those runs `planning` improves a `correction`, and `screen` forecasts what an action leads to.
`checks` say whether to trust those, and `dither` how to explore. `learner` puts them together.
"""
