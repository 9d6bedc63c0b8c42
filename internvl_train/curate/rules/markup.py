"""The rules on an answer's markup, which is LaTeX and the tags of grounding boxes."""

from internvl_train.curate.item import Item
from internvl_train.curate.rules.boxes import box_problem, fractional_box_problem, tag_problem
from internvl_train.curate.rules.code_spans import without_code
from internvl_train.curate.rules.latex import latex_imbalance
from internvl_train.curate.step import SKIP, Step, Verdict, drop, keep


class Latex(Step):
    """Drops a sample with unbalanced LaTeX in an answer, outside code."""

    def examine(self, item: Item) -> Verdict:
        for answer in item.answers:
            if "\\" not in answer and "$" not in answer:
                continue
            if imbalance := latex_imbalance(without_code(answer)):
                return drop(f"LaTeX is unbalanced: {imbalance}")
        return keep()


class Boxes(Step):
    """Drops a sample with a grounding box that is not in InternVL's form, `<box>[[x1, y1, x2, y2]]</box>`."""

    def examine(self, item: Item) -> Verdict:
        if not item.has_media:
            return SKIP
        prose_answers = [without_code(answer) for answer in item.answers]
        problem = (
            tag_problem(prose_answers)
            or box_problem(item.questions, prose_answers)
            or fractional_box_problem(item.questions, item.answers)
        )
        return drop(problem) if problem else keep()
