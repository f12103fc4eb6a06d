"""The checked arguments of a question, the work that it may take, and shared thresholds."""
