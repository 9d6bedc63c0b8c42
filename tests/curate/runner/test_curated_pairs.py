"""`curate` on preference pairs."""

from tests.builders import read_metrics, run, write_config
from tests.curate.curating import LOOP, curated, kept, prose, rejected


def test_rules_judge_the_chosen_answer_and_copies_have_both_answers_alike(tmp_path):
    pair = {"question": prose(0, 8), "chosen": prose(1), "rejected": prose(2)}
    rows = [pair, pair | {"rejected": LOOP}, pair | {"chosen": LOOP}, pair, pair | {"rejected": pair["chosen"]}]
    output = curated(tmp_path, rows, ["loops", "duplicates"])
    assert rejected(output) == {3: "loops", 4: "duplicates", 5: "read"}
    assert [row["rejected"] for row in kept(output)] == [prose(2), LOOP]
    assert prose(2) in (output / "review.html").read_text()
    train = {"objective": "dpo", "packs_per_step": 1}
    assert read_metrics(run(write_config(tmp_path, str(output / "meta.json"), train=train)))[0]["samples"] == 2


def test_pairs_that_reverse_each_other_are_held_for_review(tmp_path):
    answers = [("Yes", "No"), ("No", "Yes")]
    rows = [{"question": "Is 9 odd?", "chosen": chosen, "rejected": other} for chosen, other in answers]
    rows += [{"question": "2 + 2?", "chosen": "4", "rejected": other} for other in "35"]
    assert list(rejected(curated(tmp_path, rows), "undecided.jsonl")) == [1, 2]
