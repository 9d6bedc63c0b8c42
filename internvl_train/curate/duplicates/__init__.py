"""The `duplicates` step, which drops copies of earlier samples and leaks of test samples.

Hashes only propose pairs, and the samples themselves are then compared. `phases.py` puts the work in order:

1. `leaks.py` looks each sample up in the index of the test sets that `leak_index.py` builds. `questions.py`
   compares the questions that it finds. With a model, `edited_leaks.py` looks for test pictures that are cropped or
   padded, and `alignment.py` compares those.
2. `fingerprints.py` reduces each sample to a few hashes, two of which are of what `claims.py` finds in a short answer.
3. `candidates.py` shares the fingerprints among the ranks, and `neighbours.py` finds the pairs that look alike.
4. `comparison.py` reads both samples of each pair, and compares them with `texts.py` and `pictures.py`.
"""
