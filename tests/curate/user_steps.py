"""Steps as users write them, which the tests name as MODULE:CLASS."""

import os
import signal
from pathlib import Path

from internvl_train.curate import SKIP, Step, drop, keep, review, rewrite


class Replace(Step):
    """Replaces a text in every turn, but not inside an `<image>` tag."""

    old: str
    new: str

    def examine(self, item):
        def replace_around_tags(text):
            return "<image>".join(piece.replace(self.old, self.new) for piece in text.split("<image>"))

        return rewrite([replace_around_tags(text) for text in item.texts], "replaced")


class LoseTags(Step):
    """Makes the mistake of rewriting a sample without its `<image>` tags."""

    def examine(self, item):
        return rewrite(item.questions + item.answers)


class FirstExchange(Step):
    """Cuts a chat after its first answer."""

    def examine(self, item):
        return rewrite(item.texts[:2])


class ByField(Step):
    """Returns what the row's `do` field asks for. "bad" gets what is no verdict, and an unknown word a KeyError."""

    def examine(self, item):
        verdicts = {"keep": keep(1), "drop": drop("told to", 0), "review": review("unsure"), "bad": True, None: SKIP}
        return verdicts[item.fields.get("do")]


class Logged(Step):
    """Notes each row that it sees in a file. At a row marked `die`, it kills the job, the first time only."""

    log: Path
    batch_size: int = 0
    # Each process orders a set in its own way, which must not change the key of the step's verdicts.
    notes: frozenset[str] = frozenset("abcdefgh")

    def batch(self):
        return self.batch_size

    def examine(self, item):
        if item.fields.get("die"):
            self._kill_the_job_once()
        with self.log.open("a") as file:
            file.write(f"{item.row}\n")
        return keep()

    def _kill_the_job_once(self):
        marker = self.log.with_suffix(".died")
        if not marker.exists():
            marker.touch()
            os.killpg(0, signal.SIGKILL)
