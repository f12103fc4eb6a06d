"""The prior of the shipped model: random processes that no simulator had a part in."""
