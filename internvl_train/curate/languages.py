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


def language_code(name: str) -> str | None:
    """Return the code of a language that is given by its English name, or by a code such as `de` or `pt-BR`."""
    spelled = name.replace("-", "_").casefold()
    return next(
        (
            code
            for code, known in _names_by_code().items()
            if spelled == code.casefold() or name.casefold() == known.casefold()
        ),
        None,
    )


def language_name(code: str) -> str:
    return _names_by_code().get(code, code)


def can_tell(code: str) -> bool:
    """Return whether `possible_languages` knows the language."""
    return code in _identifier().nb_classes


@cache
def _names_by_code() -> dict[str, str]:
    from babel import Locale

    return dict(Locale("en").languages)
