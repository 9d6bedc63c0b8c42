"""Tells which language a text is in, as far as a few words can show that."""

from functools import cache
from typing import Any

# A language is possible if it is at least this likely, beside the likeliest.
_LEAST_RELATIVE_PROBABILITY = 0.3


def possible_languages(text: str) -> set[str]:
    """Return the codes of the languages that the text may be in. The shorter it is, the more there are."""
    ranking = _identifier().rank(text)
    _, best_probability = ranking[0]
    return {code for code, probability in ranking if probability >= _LEAST_RELATIVE_PROBABILITY * best_probability}


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
