"""A user's policy: how it is called, and what is made of its answer."""
