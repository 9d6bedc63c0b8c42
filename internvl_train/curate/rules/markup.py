"""The rules on an answer's markup, which is LaTeX and the tags of grounding boxes."""

import re
from typing import ClassVar

from internvl_train.curate.item import Item
from internvl_train.curate.rules.boxes import malformed_box, unclosed_tag
from internvl_train.curate.rules.code_spans import without_code
from internvl_train.curate.rules.latex import latex_imbalance
from internvl_train.curate.step import Step
from internvl_train.curate.verdicts import SKIP, Verdict, drop, keep

# An answer to such a question names commands one by one.
_ASKS_ABOUT_LATEX = re.compile(
    r"(?=.*\b(?:la)?tex\b).*\b(?:command|environment|error|wrong|why|missing)", re.IGNORECASE | re.DOTALL
)


class Latex(Step):
    """Drops a sample with unbalanced LaTeX in an answer, outside code."""

    VERSION: ClassVar[int] = 2

    def examine(self, item: Item) -> Verdict:
        for answer in item.answers:
            if "\\" not in answer and "$" not in answer:
                continue
            imbalance = latex_imbalance(without_code(answer))
            if imbalance and (item.has_media or not any(map(_ASKS_ABOUT_LATEX.match, item.questions))):
                return drop(f"LaTeX is unbalanced: {imbalance}")
        return keep()


class Boxes(Step):
    """Drops a sample with a malformed grounding box."""

    VERSION: ClassVar[int] = 2

    def examine(self, item: Item) -> Verdict:
        if not item.has_media:
            return SKIP
        prose_answers = [without_code(answer) for answer in item.answers]
        return unclosed_tag(prose_answers) or malformed_box(item, prose_answers) or keep()
