"""Runs the steps over the data, part by part, and stores their verdicts so that a rerun repeats nothing.

- A *part* is one span of one file, and the unit of work. A *row index* counts from 0 within a part.
- A *made sample* is one that a step has made of a row. It has that row's index, and a *lineage* of its own.
- A *phase* is one sweep of a step over the data. Most steps have one, and `duplicates` has up to three.
- A *phase group* is neighbouring phases that run together, on one reading of each part.
- The *verdict store* is the file that holds one phase group's verdicts on one part.
- The *verdict log* lists the groups that have run. Replaying their stores gives the *row state* of every sample.
"""
