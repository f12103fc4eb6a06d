"""Tasks whose true values can be computed or simulated."""

__all__: list[str] = []
