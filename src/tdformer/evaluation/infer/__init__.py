"""The third stage: intervals, warnings and decisions, from scores alone."""
