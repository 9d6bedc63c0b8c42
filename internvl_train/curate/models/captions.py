"""Tells which samples are a picture and its caption. "How many? Two." must not be judged or replaced as a caption."""

import re
from typing import Literal

from internvl_train.curate.item import Item

# With `all`, any first answer about one image counts as its caption.
SampleScope = Literal["captions", "all"]

_THE_PICTURE = r"(?:the |this |that )(?:\w+ )?(?:image|picture|photo|photograph|scene)\b(?!'s)"
_ASKS_FOR_A_CAPTION = re.compile(
    rf"\b(?:describe|caption|summari[sz]e) (?:{_THE_PICTURE}|(?:it|this)\W*$|what you see)"
    rf"|\b(?:description|caption|summary|account|interpretation|explanation) (?:of|for) {_THE_PICTURE}"
    rf"|^what(?:'s| is) (?:shown )?in {_THE_PICTURE}\W*$"
    # The Chinese for "describe this picture"
    r"|描述(?:一下)?(?:这张|这幅|这个|该|此)?(?:图片?|图像|照片)(?:的内容)?\W*$",
    re.IGNORECASE,
)


def is_captioned(item: Item, scope: SampleScope) -> bool:
    """Return whether the sample has one image, in a first question whose answer is learned and counts as a caption."""
    turns = [turn for turn in item.sample.turns if turn.role != "system"]
    has_one_image = len(item.sample.media) == 1 and not item.sample.videos
    if not has_one_image or len(turns) < 2:
        return False
    first_turn, second_turn = turns[:2]
    opens_with_image = first_turn.role == "user" and any(not isinstance(piece, str) for piece in first_turn.parts)
    if not opens_with_image or not second_turn.supervised:
        return False
    if scope == "all":
        return True
    question = item.questions[0]
    return question in ("", item.part.source.caption_prompt) or bool(_ASKS_FOR_A_CAPTION.search(question))
