"""One package for each paper: run its experiments, measure its claims, and draw them."""
