"""A learned model of what follows a state and an action, and rollouts in it."""
