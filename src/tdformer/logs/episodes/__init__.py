"""How the rows of a log make episodes: their order, their ends and their gaps."""
