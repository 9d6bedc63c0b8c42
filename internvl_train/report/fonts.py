"""Tells which of some fonts cover each language in the data, and renders text in them."""

import json
import random
import textwrap
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from fontTools.ttLib import TTFont
from PIL import Image, ImageDraw, ImageFont, features

from internvl_train.config.meta import PATHS_FROM_META
from internvl_train.curate.languages import language_name, possible_languages
from internvl_train.errors import UserError
from internvl_train.io.atomic import append_json_lines, atomic_folder
from internvl_train.io.progress import print_line
from internvl_train.wording import first_line

_FONT_SUFFIXES = (".ttf", ".otf", ".ttc", ".otc")
# A font covers a language if it has the glyphs for this share of its letters. The rest may be a stray foreign name.
_COVERED_SHARE = 0.995
_LINE_CHARACTERS = 48
_FONT_SIZES = range(20, 41)
_MARGIN = 12
_QUESTION = "Transcribe the text in this image."
# Pillow's basic layout draws these scripts rightly. Others need Raqm to join, stack or reverse their letters.
_SIMPLE_SCRIPTS = ("LATIN", "GREEK", "CYRILLIC", "CJK", "HIRAGANA", "KATAKANA", "HANGUL SYLLABLE")


@dataclass(frozen=True)
class Font:
    path: Path
    characters: frozenset[str]


@dataclass(frozen=True)
class Language:
    name: str
    texts: list[str]
    covering_fonts: list[Font]
    # No font has these letters.
    lacking_letters: str


def load_fonts(paths: Sequence[Path]) -> list[Font]:
    """Read font files, and those in folders at any depth. Of a collection, the first font counts."""
    files: list[Path] = []
    for path in paths:
        found = sorted(file for file in path.rglob("*") if file.suffix.lower() in _FONT_SUFFIXES)
        if not found and not path.is_file():
            raise UserError(f"--fonts: no font at {path}. Name a file such as NAME.ttf, or a folder that has some.")
        files += found or [path]
    return [_load_font(file) for file in dict.fromkeys(file.resolve() for file in files)]


def _load_font(path: Path) -> Font:
    try:
        with path.open("rb") as file:
            code_points = TTFont(file, fontNumber=0, lazy=True).getBestCmap() or {}
    except Exception as error:  # fontTools raises whatever its parser meets in a damaged table.
        raise UserError(f"--fonts: {path} cannot be read as a font ({first_line(error)}). Remove it.") from None
    return Font(path, frozenset(map(chr, code_points)))


def languages_of(texts: Iterable[str], fonts: Sequence[Font]) -> list[Language]:
    """Return the texts' languages, the commonest first. Texts too short to tell are grouped by their script."""
    texts_by_name = defaultdict(list)
    for text in dict.fromkeys(unicodedata.normalize("NFC", text) for text in texts):
        scripts = Counter(unicodedata.name(letter, "other").split()[0] for letter in text if letter.isalpha())
        if not scripts:
            continue
        code, *other_codes = possible_languages(text)
        ((script, _),) = scripts.most_common(1)
        texts_by_name[f"Short texts in {script} script" if other_codes else language_name(code)].append(text)
    languages = [_language(name, own_texts, fonts) for name, own_texts in texts_by_name.items()]
    return sorted(languages, key=lambda language: -len(language.texts))


def _language(name: str, texts: list[str], fonts: Sequence[Font]) -> Language:
    letters = Counter(filter(_is_letter, "".join(texts)))

    def covers(font: Font) -> bool:
        covered = sum(count for letter, count in letters.items() if letter in font.characters)
        return covered >= _COVERED_SHARE * letters.total()

    lacking = [letter for letter, _ in letters.most_common() if not any(letter in font.characters for font in fonts)]
    return Language(name, texts, list(filter(covers, fonts)), "".join(lacking))


def _is_letter(character: str) -> bool:
    """Vowel signs and accents are marks, which a font needs as much as letters."""
    return unicodedata.category(character)[0] in "LM"


def render_texts(languages: Sequence[Language], lines_per_language: int, folder: Path) -> int:
    """Write pictures of each language's lines, in its fonts in turn, as a source that trains. Return their number."""
    rows: list[dict[str, Any]] = []
    with atomic_folder(folder) as draft:
        (draft / "images").mkdir()
        for language in languages:
            draws = random.Random(language.name)
            pairs = _lines_with_fonts(language, draws)[:lines_per_language]
            if not pairs:
                print_line(f"{language.name} is not rendered: no font has all characters of any of its lines.")
            elif not features.check("raqm") and not all(_is_simple(line) for line, _ in pairs):
                print_line(f"{language.name} is not rendered: its script needs Raqm. Install FriBiDi for Pillow.")
                continue
            for line, font in pairs:
                name = f"images/{len(rows):06}.png"
                _render(line, font, draws).save(draft / name)
                notes = {"meta": {"language": language.name, "font": font.path.name}}
                rows.append({"image": name, "question": _QUESTION, "answer": line, **notes})
        if not rows:
            raise UserError("--render: no line could be rendered. The page names the letters that the fonts lack.")
        append_json_lines(draft / "rows.jsonl", rows)
        meta = {"rendered_text": {"annotation": "rows.jsonl", PATHS_FROM_META: True, "data_augment": "document"}}
        (draft / "meta.json").write_text(json.dumps(meta, indent=2) + "\n")
    return len(rows)


def _lines_with_fonts(language: Language, draws: random.Random) -> list[tuple[str, Font]]:
    """Pair lines with fonts that have all their characters. Each font gets one line before any gets another."""
    lines = list(dict.fromkeys(line for text in language.texts for line in textwrap.wrap(text, _LINE_CHARACTERS)))
    # Markup would be read as a tag when the row is trained on.
    lines = [line for line in lines if "<" not in line and line.isprintable()]
    lines_by_font = []
    for font in draws.sample(language.covering_fonts, len(language.covering_fonts)):
        drawable = [line for line in lines if font.characters.issuperset(line)]
        lines_by_font.append([(line, font) for line in draws.sample(drawable, len(drawable))])
    return [pair for one_of_each in zip_longest(*lines_by_font) for pair in one_of_each if pair]


def _is_simple(line: str) -> bool:
    return all(unicodedata.name(letter, "").startswith(_SIMPLE_SCRIPTS) for letter in filter(_is_letter, line))


def _render(line: str, font: Font, draws: random.Random) -> Image.Image:
    sized_font = ImageFont.truetype(font.path, draws.choice(_FONT_SIZES))
    left, top, right, bottom = map(round, sized_font.getbbox(line))
    picture = Image.new("L", (right - left + 2 * _MARGIN, bottom - top + 2 * _MARGIN), draws.randint(215, 255))
    ImageDraw.Draw(picture).text((_MARGIN - left, _MARGIN - top), line, draws.randint(0, 70), sized_font)
    return picture
