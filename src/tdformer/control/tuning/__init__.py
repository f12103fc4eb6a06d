"""`tune`: a search over the parameters of a user's own controller, in the model of a log."""
