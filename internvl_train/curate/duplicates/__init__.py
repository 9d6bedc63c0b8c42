"""The `duplicates` step, which drops copies of earlier samples and leaks of test samples.

Hashes only propose pairs, and the samples themselves are then compared. `phases.py` puts the work in order:

1. `leaks.py` looks each sample up in the index of the test sets that `leak_index.py` builds. `questions.py`
   compares the questions that it finds.
2. `fingerprints.py` reduces each sample to a few hashes, two of which are of what `claims.py` finds in a short answer.
3. `candidates.py` gathers all fingerprints on one rank, where `neighbours.py` finds the pairs that look alike.
4. `comparison.py` reads both samples of each pair, and compares them with `texts.py` and `pictures.py`.
"""
