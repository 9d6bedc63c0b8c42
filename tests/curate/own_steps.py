"""Steps as users write them."""

import os
import signal
from pathlib import Path

from internvl_train.curate import SKIP, Step, drop, keep, review, rewrite


class Replace(Step):
    old: str
    new: str

    def examine(self, item):
        return rewrite(
            ["<image>".join(one.replace(self.old, self.new) for one in text.split("<image>")) for text in item.texts],
            "replaced",
        )


class LoseTags(Step):
    def examine(self, item):
        return rewrite(item.questions + item.answers)


class FirstExchange(Step):
    def examine(self, item):
        return rewrite(item.texts[:2])


class ByField(Step):
    def examine(self, item):
        return {"keep": keep(1), "drop": drop("told to", 0), "review": review("unsure"), "bad": True, None: SKIP}[
            item.fields.get("do")
        ]


class Logged(Step):
    """Notes each row that it sees in a file. At a row marked `die`, it ends the job once."""

    log: Path
    size: int = 0
    # Each process orders a set in its own way.
    notes: frozenset[str] = frozenset("abcdefgh")

    def batch(self):
        return self.size

    def examine(self, item):
        if item.fields.get("die") and not (mark := self.log.with_suffix(".died")).exists():
            mark.touch()
            os.killpg(0, signal.SIGKILL)
        with self.log.open("a") as file:
            file.write(f"{item.row}\n")
        return keep()
