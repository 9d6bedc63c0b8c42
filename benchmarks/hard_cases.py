"""How many sound rows the default steps lose, and how many bad ones they catch, among rows that look like the others.

    python -m benchmarks.hard_cases [--list] [SET ...]

The rows in hard_rows/ are made up and model-labelled, and were written without a look at the rules. A row that is
held for review counts as lost, or as caught.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.curations import curated
from benchmarks.jobs import REFERENCE

FOLDER = Path(__file__).with_name("hard_rows")


class Outcome(NamedTuple):
    sound_rows: int
    bad_rows: int
    # The sound rows that were stopped, by their ids, with the reasons, and how many of them are only held for review.
    lost: dict[str, str]
    held: int
    missed: list[str]


def measure(name: str) -> Outcome:
    rows = [json.loads(line) for line in (FOLDER / f"rows-{name}.jsonl").read_bytes().splitlines()]
    for row in rows:
        if "image" in row:
            row["image"] = str(REFERENCE / "images" / row["image"])
    test_sets = {"tests": {"annotation": str(FOLDER / f"tests-{name}.jsonl")}}
    with tempfile.TemporaryDirectory() as folder:
        result = curated(Path(folder), rows, ["defaults", {"step": "duplicates", "test_sets": test_sets}])
    reasons = {line["id"]: line["reason"] for line in result["rejected"] + result["undecided"]}
    sound = {row["id"] for row in rows if row["expect"] == "keep"}
    bad = {row["id"] for row in rows} - sound
    lost = {row_id: reason for row_id, reason in reasons.items() if row_id in sound}
    held = sum(line["id"] in sound for line in result["undecided"])
    return Outcome(len(sound), len(bad), lost, held, missed=sorted(bad - reasons.keys()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="*", metavar="SET")
    parser.add_argument("--list", action="store_true", help="Name each row that is lost or missed.")
    options = parser.parse_args()
    print("| Set | Sound rows lost | Of those, held for review | Bad rows caught |\n|---|---|---|---|")
    for name in options.sets or sorted(file.stem.removeprefix("rows-") for file in FOLDER.glob("rows-*.jsonl")):
        outcome = measure(name)
        caught = f"{outcome.bad_rows - len(outcome.missed)} of {outcome.bad_rows}"
        print(f"| {name} | {len(outcome.lost)} of {outcome.sound_rows} | {outcome.held} | {caught} |")
        if options.list:
            print(*(f"  lost {row_id}: {reason}" for row_id, reason in outcome.lost.items()), sep="\n")
            print(*(f"  missed {row_id}" for row_id in outcome.missed), sep="\n")


if __name__ == "__main__":
    main()
