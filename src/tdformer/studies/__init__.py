"""One package for each study: run its experiments, measure its claims, and draw them."""
