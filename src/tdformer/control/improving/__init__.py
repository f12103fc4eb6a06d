"""`improve`: candidates for a better policy, the choice among them, and their export."""
