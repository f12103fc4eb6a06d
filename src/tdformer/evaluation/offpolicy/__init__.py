"""The value of a policy that did not make the log: TD on tokens (s, a)."""
