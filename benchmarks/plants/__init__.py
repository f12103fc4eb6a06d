"""Choosing a controller from one long log of a plant, against true values and an ARX model.

Seeds below 2,000 are for setting constants. Published figures come from the others.
"""
