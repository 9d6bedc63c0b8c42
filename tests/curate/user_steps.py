"""Steps as users write them, which the tests name as MODULE:CLASS."""

import os
import signal
from pathlib import Path

from PIL import ImageOps

from internvl_train.curate import (
    SKIP,
    PromptedStep,
    Request,
    Step,
    drop,
    examine_where,
    keep,
    make,
    new_sample,
    review,
    rewrite,
)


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


class Quiz(Step):
    """Makes a sample of each word of the answer. It refuses `bad`, and is unsure of `odd`."""

    replace: bool = False

    def examine(self, item):
        samples = []
        for word in item.answers[0].split():
            sample = new_sample([("Say a word.", word)], score=len(word), model="quizzer", prompt="One word")
            outcomes = {"bad": sample.dropped("it is bad"), "odd": sample.held("it is odd")}
            samples.append(outcomes.get(word, sample))
        return make(samples, replace=self.replace)


class Mirror(Step):
    """Flips the last image, in place or in a new sample."""

    adds: bool = False

    def examine(self, item):
        images = list(item.images())
        flipped = {len(images) - 1: ImageOps.mirror(images[-1])}
        if self.adds:
            return make([new_sample(images=flipped)])
        return rewrite(images=flipped, fields={"side": "other"}, model="mirror")


class Mistaken(Step):
    mistake: str

    def examine(self, item):
        return {
            "bare": new_sample([("Q", "A")]),
            "unchanged": make([new_sample()]),
            "tags": make([new_sample([("<image><image>Q", "A")])]),
            "empty": make([new_sample([("Q", " ")])]),
            "position": rewrite(images={5: next(item.images())}),
            "json": rewrite(fields={"when": {1}}),
            "field": rewrite(fields={"answer": "A"}),
            "clip": make([new_sample(clip=(0, 1))]),
        }[self.mistake]


class AltText(PromptedStep):
    """The example of docs/making-data.md."""

    NEEDS_TEXT = False
    STARTS_FROM_PICTURES = True

    def examine_all(self, items):
        return examine_where(items, lambda item: item.has_media, self.describe)

    def describe(self, items):
        prompt = "Write alt text for this image."
        replies = self.ask([Request(prompt, list(item.pictures())) for item in items])
        verdicts = []
        for item, reply in zip(items, replies, strict=True):
            if reply.failure:
                sample = drop(reply.failure)
            else:
                sample = new_sample([(prompt, reply.final_text)], model=self.model, prompt=prompt)
            verdicts.append(make([sample], replace=not item.has_text))
        return verdicts
