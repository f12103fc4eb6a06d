"""The public functions, and the evaluator that keeps a fit for them."""
