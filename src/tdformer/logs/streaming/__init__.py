"""Read a log in pieces of whole episodes, so that it need not fit in memory.

Each file is outlined, the outlines give a plan of where to cut, and any process can read any piece.
"""
