"""What small models achieve in `curate`'s generating steps.

    python -m benchmarks.judging META [URL]

META is an InternVL meta file of one source, with one image in each row and a caption as its first answer. Without the
URL of an OpenAI-compatible server that has both models, they run in this process.
"""

import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from benchmarks.curations import Row, curated, rows_of
from benchmarks.made_up import chat_row

JUDGE, CAPTIONER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
OF_EACH_KIND = 16


def judged_rows(step: str, draws: random.Random) -> list[Row]:
    """Sums, half of them with a sound answer. The others are wrong for `quality`, and loop for `repetition`."""
    rows = []
    for is_sound in [True, False] * OF_EACH_KIND:
        a, b = draws.randint(2, 40), draws.randint(2, 40)
        answer = f"The sum of {a} and {b} is {a + b if is_sound or step == 'repetition' else a * b + 7}. "
        repeats = 8 if step == "repetition" and not is_sound else 1
        rows.append(chat_row(f"What is {a} plus {b}?", answer * repeats, id=is_sound))
    return rows


def main(meta: Path, url: str | None) -> None:
    draws, server = random.Random(0), {"url": url, "concurrency": 2} if url else {}
    pictures = draws.sample(rows_of(meta), OF_EACH_KIND)
    with tempfile.TemporaryDirectory() as name:
        for step in ("quality", "repetition"):
            judge, started = {"step": step, "model": JUDGE, "max_new_tokens": 24, **server}, time.monotonic()
            result = curated(Path(name), judged_rows(step, draws), [judge])
            for is_sound in (True, False):
                counts = {key: sum(row["id"] is is_sound for row in listed) for key, listed in result.items()}
                print(f"{step}, {'sound' if is_sound else 'faulty'} samples: {counts}")
            print(
                f"  in {time.monotonic() - started:.0f} s",
                *(row["reason"] for row in result["undecided"][:3]),
                sep="\n  ",
            )

        # By default it enlarges each picture to 17 tiles.
        options = {} if url else {"options": {"do_image_splitting": False}}
        recaption: Row = {"step": "recaption", "model": CAPTIONER, "max_new_tokens": 48, "later_turns": "cut"}
        recaption |= {"at_least": 0.02}  # The filter's threshold, to see what would get past it.
        started = time.monotonic()
        result = curated(Path(name), pictures, [{"step": "similarity", "at_least": -1}, recaption | server | options])
        new = [row for row in result["kept"] if "before" in row["curation"][1]]
        old_score, new_score = (mean(row["curation"][at]["score"] for row in new) for at in (0, 1))
        print(f"recaption: {len(new)} of {len(pictures)} rewritten, {len(result['undecided'])} undecided, ", end="")
        print(f"similarity {old_score:.3f} before and {new_score:.3f} after, in {time.monotonic() - started:.0f} s")
        for row in new:
            print(f"  {row['curation'][1]['before'][1]!r} -> {row['conversations'][1]['value']!r}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] if sys.argv[2:] else None)
