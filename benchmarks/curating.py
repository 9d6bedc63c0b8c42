"""How fast `curate` is on text, and how its time and memory grow.

python -m benchmarks.curating [SAMPLES ...]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import psutil

from benchmarks.made_up import chat_row, write_jsonl

TEXT_RULES = "[length, encoding, zeros, loops, refusals, latex, boxes]"
_SYLLABLES = [start + vowel for start in "bdfgklmnprstvz" for vowel in "aeiou"]


def rows(count: int) -> Iterator[dict[str, Any]]:
    """Questions of 15 words and answers of 20 to 200, by Zipf's law. A twentieth are copies, and as many near ones."""
    draws = random.Random(0)
    vocabulary = ["".join(draws.choices(_SYLLABLES, k=1 + min(3, len(str(rank)) - 1))) for rank in range(20_000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(vocabulary) + 1)))
    recent: list[tuple[str, str]] = []

    def sentence(words: int) -> str:
        return " ".join(draws.choices(vocabulary, cum_weights=weights, k=words)).capitalize()

    for number in range(count):
        if number % 10 == 9:
            question, answer = recent[draws.randrange(len(recent))]
            answer += " Done." * (number % 20 == 9)
        else:
            question, answer = f"{sentence(15)}?", " ".join(f"{sentence(10)}." for _ in range(draws.randint(2, 20)))
            answer = answer.replace(" ", " — ", number % 4 == 0)  # Text that is not ASCII takes longer to check.
            recent += [(question, answer)] if len(recent) < 100_000 else []
        yield chat_row(question, answer, id=number)


def measure(config: Path, *overrides: str) -> tuple[float, float, int]:
    """The command's seconds, the peak private megabytes of all its processes, and the samples that it dropped."""
    with tempfile.TemporaryDirectory(dir=config.parent) as output:
        places = [f"output_dir={output}/out", f"cache_dir={output}/cache"]
        started, peak = time.perf_counter(), 0
        command = [sys.executable, "-m", "internvl_train", "curate", str(config), *places, *overrides]
        process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error):
                memories = [one.memory_info() for one in (process, *process.children(recursive=True))]
                peak = max(peak, sum(memory.rss - memory.shared for memory in memories))
            time.sleep(0.05)
        seconds = time.perf_counter() - started
        return seconds, peak / 1e6, json.loads(Path(output, "out", "curation.json").read_bytes())["dropped"]


def main(sizes: list[int]) -> None:
    with tempfile.TemporaryDirectory() as name:
        config = Path(name, "curate.json")
        for size in sizes:
            path = write_jsonl(Path(name, "rows.jsonl"), rows(size))
            config.write_text(json.dumps({"sources": {"text": {"annotation": str(path)}}}))
            runs = {"defaults, 2 workers": ["workers=2"]}
            if size == sizes[0]:
                runs |= {
                    f"text rules, {count} workers": [f"workers={count}", f"steps={TEXT_RULES}"] for count in (1, 2)
                }
            for title, overrides in runs.items():
                seconds, megabytes, dropped = measure(config, *overrides)
                rate = size / seconds / int(overrides[0][-1])
                print(f"{size:,} samples, {title}: {seconds:.1f} s, {rate:,.0f} a second for each worker, ", end="")
                print(f"{megabytes:,.0f} MB, {dropped:,} dropped", flush=True)


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [100_000, 300_000, 1_000_000])
