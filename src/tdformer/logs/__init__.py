"""`Trajectories`, and the readers that end in it."""
