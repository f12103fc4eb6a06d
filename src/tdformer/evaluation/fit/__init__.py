"""The first stage: all that is learned from a log before any policy is known."""
