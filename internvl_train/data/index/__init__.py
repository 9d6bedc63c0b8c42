"""Tokenizes and measures every sample once, so that the plan can be made from integers alone.

A sample goes through `tokenizing`, `measuring` and `pack_limits`, and comes out as an entry (`entries`).
The other modules spread that work over ranks and cores, and keep its results in the cache.
"""
