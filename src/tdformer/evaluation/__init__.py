"""The estimator that users call. `docs/estimator.md` gives the method."""
