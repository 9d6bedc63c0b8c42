"""Which samples are a picture and its caption. "How many? Two." is not, and must not be judged or replaced as one."""

import re
from typing import Literal

from internvl_train.curate.item import Item

Samples = Literal["captions", "all"]

_PICTURE = r"(?:the |this |that )(?:\w+ )?(?:image|picture|photo|photograph|scene)\b(?!'s)"
_ASKS_FOR_A_CAPTION = re.compile(
    rf"\b(?:describe|caption|summari[sz]e) (?:{_PICTURE}|(?:it|this)\W*$|what you see)"
    rf"|\b(?:description|caption|summary|account|interpretation|explanation) (?:of|for) {_PICTURE}"
    rf"|^what(?:'s| is) (?:shown )?in {_PICTURE}\W*$"
    r"|描述(?:一下)?(?:这张|这幅|这个|该|此)?(?:图片?|图像|照片)(?:的内容)?\W*$",
    re.IGNORECASE,
)


def is_captioned(item: Item, samples: Samples) -> bool:
    """It has one image, which is in its first question."""
    turns = [turn for turn in item.sample.turns if turn.role != "system"]
    if len(item.sample.media) != 1 or item.sample.videos or len(turns) < 2:
        return False
    if turns[0].role != "user" or all(isinstance(part, str) for part in turns[0].parts) or not turns[1].supervised:
        return False
    question = item.questions[0]
    return (
        samples == "all"
        or question in ("", item.part.source.caption_prompt)
        or bool(_ASKS_FOR_A_CAPTION.search(question))
    )
