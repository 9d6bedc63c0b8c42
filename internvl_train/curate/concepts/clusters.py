"""Groups embeddings into concepts.

k-means would split a dense cluster into several of ordinary size, and so hide it. Here a concept is all that lies
within a fixed distance of a centre, and the densest places get their centres first.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# These are unit vectors, in an array [samples, hidden].
Embeddings = NDArray[np.float32]

CONCEPT_SIMILARITY = 0.8

# This bounds the matrix of cosines that is held at once.
_ROWS_AT_A_TIME = 1024


class Concept(NamedTuple):
    # Both are indices into the embeddings. The centre is one of the members.
    centre: int
    members: NDArray[np.int64]


def find_concepts(embeddings: Embeddings, similarity: float) -> list[Concept]:
    """Return concepts that hold each sample once, the densest first. A sample is in the first one that is close."""
    neighbours = np.zeros(len(embeddings), np.int64)
    for start in range(0, len(embeddings), _ROWS_AT_A_TIME):
        rows = slice(start, start + _ROWS_AT_A_TIME)
        neighbours[rows] = (embeddings[rows] @ embeddings.T >= similarity).sum(1)

    is_free = np.ones(len(embeddings), bool)
    concepts = []
    for centre in np.argsort(-neighbours, kind="stable").tolist():
        if not is_free[centre]:
            continue
        members = np.array([centre])
        if neighbours[centre] > 1:
            members = np.union1d(members, np.flatnonzero(is_free & (embeddings @ embeddings[centre] >= similarity)))
        is_free[members] = False
        concepts.append(Concept(centre, members))
    return concepts
