"""Every answer that `templates` gives is true of its row, by a reading of the question that is independent of it."""

import json
import random
import re
from collections import Counter

from tests.builders import row
from tests.curate.curating import curated, exchanges, kept, photo, reasons, saved, trained_on

ALL = {"step": "templates", "questions": 100}


def test_answers_about_boxes_are_true(tmp_path):
    draws = random.Random(0)
    names = ["cat", "dog", "cup", "fork", "sofa"]
    coco = {"images": [], "annotations": [], "categories": [{"id": n, "name": name} for n, name in enumerate(names)]}
    truths = []
    for number in range(12):
        coco["images"].append({"id": number, "file_name": saved(tmp_path, f"{number}.png", photo(number, (200, 100)))})
        truths.append({})
        for left in draws.sample(range(100), draws.randint(1, 5)):
            category = draws.randrange(len(names))
            coco["annotations"].append({"image_id": number, "category_id": category, "bbox": [left, 10, 50, 20]})
            truths[-1].setdefault(names[category], []).append([5 * left, 100, 5 * left + 250, 300])
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    output = curated(tmp_path, {"s": {"annotation": str(tmp_path / "coco.json")}}, [ALL, "defaults"])

    kinds = Counter()
    for made in kept(output):
        if "messages" not in made:
            continue
        truth = truths[int(made["images"][0].removesuffix(".png"))]
        question, answer = (message["content"] for message in made["messages"])
        name = next((name for name in names if re.search(rf"\b{name}\b", question)), None)
        boxes = sorted(truth.get(name, []))
        if "<box>" in question:
            kinds["region"] += 1
            assert json.loads(re.search(r"\[\[.*\]\]", question)[0])[0] in truth[answer]
        elif "<ref>" in question:
            kinds["found" if boxes else "not found"] += 1
            assert answer == (
                f"<ref>{name}</ref><box>{boxes}</box>" if boxes else f'There is no "{name}" in the image.'
            )
        elif re.search("How many|Count", question):
            kinds["count"] += 1
            assert answer == str(len(boxes))
        else:
            kinds[answer] += 1
            assert answer == ("Yes." if boxes else "No.")
    assert len(kinds) == 6
    assert kinds["Yes."] == kinds["No."]
    assert reasons(output) == []
    assert len(trained_on(output)) == 12 + kinds.total()


def test_labels_give_varied_true_questions_that_do_not_depend_on_the_order_of_rows(tmp_path):
    labels = ["red_apple", "apple", "pear", "plum", "fig"] * 6
    rows = [{"image": saved(tmp_path, f"{n}.png", photo(n)), "label": label} for n, label in enumerate(labels)]
    output = curated(tmp_path, rows, ["templates"])
    made = [row for row in kept(output) if "messages" in row]
    assert len(made) == 4 * len(rows)
    assert len({row["curation"][-1]["prompt"] for row in made}) >= 9
    for sample in made:
        label = labels[int(sample["images"][0].removesuffix(".png"))].replace("_", " ")
        question, answer = (message["content"] for message in sample["messages"])
        if answer in "ABCD":
            assert f"\n{answer}. {label}\n" in question
            assert "apple" not in label or question.count("apple") == 1
        elif answer == "No.":
            assert label.split()[-1] not in question
        else:
            assert f'"{label}"' in question if answer == "Yes." else answer == label
    in_order = sorted(exchanges(output))
    assert sorted(exchanges(curated(tmp_path, rows[::-1], ["templates"]))) == in_order


def test_nothing_is_counted_or_called_absent_where_boxes_may_be_missing(tmp_path):
    image = saved(tmp_path, "a.png", photo(0))
    listed = [
        row("<image>\nDetect.", f"<ref>{name}</ref><box>[[1, 2, 3, 4]]</box>", image=image) for name in ("a b", "c")
    ]
    referred = row("<image>\nFind <ref>cup</ref>.", "<ref>cup</ref><box>[[1, 2, 3, 4]]</box>", image=image)
    in_prose = row("<image>\nDescribe.", "A <ref>pot</ref><box>[[1, 2, 3, 4]]</box> and more.", image=image)
    step = ALL | {"kinds": ["counting", "presence"]}
    output = curated(tmp_path, [referred, in_prose, *listed], [step])
    assert {row["curation"][-1]["origin"]["row"] for row in kept(output) if "messages" in row} == {3, 4}
    assert exchanges(curated(tmp_path, listed, [step | {"all_objects_have_boxes": False}])) == []


def test_tables_and_objects_need_no_text(tmp_path):
    image = saved(tmp_path, "a.png", photo(0, (200, 100)))
    markdown = "| Town | People |\n|---|--:|\n| Ayr | 1,200 |\n| Bath | 950 |\n| Total | 2,150 |"
    rows = [
        {"image": image, "table": markdown},
        {"image": image, "table": [{"Town": "Ayr", "People": 7}, {"Town": "Ayr", "People": 7}]},
        {"image": image, "objects": {"ref": ["cup"], "bbox": [[20, 10, 40, 50]]}},
    ]
    people = {"Ayr": "1,200", "Bath": "950", "Total": "2,150"}
    answers = set()
    for seed in range(4):
        output = curated(tmp_path, rows, [ALL | {"kinds": ["table", "grounding"], "seed": seed}])
        *about_table, located = exchanges(output)
        assert located[1] == "<ref>cup</ref><box>[[100, 100, 200, 500]]</box>"
        assert len(about_table) == len(kept(output)) - 1 == 2
        for question, answer in about_table:
            town = next((town for town in people if town in question), None)
            assert answer == (people[town] if town else "Ayr" if "highest" in question else "Bath")
            answers.add(answer)
        assert reasons(output) == ["it has no text, and no label, boxes or table to ask about"]
    assert len(answers) > 2


def test_a_label_that_answers_another_question_is_no_class(tmp_path):
    rows = [{"image": saved(tmp_path, "a.png", photo(0)), "question": "Is it raining?", "label": "yes"}]
    assert exchanges(curated(tmp_path, rows, ["templates"])) == []
