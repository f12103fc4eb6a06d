"""A log as the estimators read it: its survey, spaces, scaling, folds and batches."""
