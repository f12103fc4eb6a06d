"""The second stage: each estimator turns a fit and a policy into a score."""
