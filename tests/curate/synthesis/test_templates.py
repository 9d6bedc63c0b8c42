"""Every answer that `templates` gives is true of its row, by a reading of the question that is independent of it."""

import json
import random
import re
from collections import Counter
from unittest.mock import patch

from internvl_train.curate.synthesis import ocr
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
            assert answer == (f"<ref>{name}</ref><box>{boxes}</box>" if boxes else f"There is no {name} in the image.")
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
            assert label in question if answer == "Yes." else answer == label
    in_order = sorted(exchanges(output))
    assert sorted(exchanges(curated(tmp_path, rows[::-1], ["templates"]))) == in_order


def test_nothing_is_counted_or_called_absent_where_boxes_may_be_missing(tmp_path):
    image = saved(tmp_path, "a.png", photo(0))
    listed = [
        row(
            "<image>\nDetect all objects.",
            f"<ref>{name}</ref><box>[[1, 2, 3, 4]]</box>",
            image=saved(tmp_path, f"{name}.png", photo(1)),
        )
        for name in ("b", "c")
    ]
    referred = row("<image>\nFind <ref>cup</ref>.", "<ref>cup</ref><box>[[1, 2, 3, 4]]</box>", image=image)
    in_prose = row("<image>\nDescribe.", "A <ref>pot</ref><box>[[1, 2, 3, 4]]</box> and more.", image=image)
    step = ALL | {"kinds": ["counting", "presence"]}
    others = [
        row("<image>\n请找出图中的猫", "<ref>猫</ref><box>[[1, 2, 3, 4]]</box>", image=image),
        row("<image>\nWhere is the leftmost of the men?", "<ref>man</ref><box>[[1, 2, 3, 4]]</box>", image=image),
        row("<image>\nFind <ref-object>", "<bbox>", image=image)
        | {"objects": {"ref": ["dog"], "bbox": [[1, 2, 3, 4]]}},
        row("<image>\nWhat?", "A dog.", image=image) | {"objects": ["dog", "bone"], "table": [{}]},
    ]
    output = curated(tmp_path, [referred, in_prose, *listed, *others], [step])
    assert {row["curation"][-1]["origin"]["row"] for row in kept(output) if "messages" in row} == {3, 4}
    assert reasons(output) == []
    for question, _ in exchanges(curated(tmp_path, [referred, in_prose, *others], [ALL | {"kinds": "grounding"}])):
        assert re.search("Locate one|a bounding box", question)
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
        assert len(about_table) == len(kept(output)) - 2 == 2
        for question, answer in about_table:
            town = next((town for town in people if town in question), None)
            assert answer == (people[town] if town else "Ayr" if "highest" in question else "Bath")
            answers.add(answer)
    assert len(answers) > 2


def test_a_label_that_answers_another_question_is_no_class(tmp_path, capsys):
    rows = [{"image": saved(tmp_path, "a.png", photo(0)), "question": "Is it raining?", "label": "yes"}]
    assert exchanges(curated(tmp_path, rows, ["templates"])) == []
    assert "`templates` has found no sample to work on" in capsys.readouterr().out


def test_an_image_with_several_labels_lacks_none_of_them(tmp_path, capsys):
    rows = [{"image": saved(tmp_path, "a.png", photo(0)), "label": label} for label in ("fig", "yam")]
    assert [answer for _, answer in exchanges(curated(tmp_path, rows, [ALL]))] == ["fig", "yam"]
    assert "an image has several labels" in capsys.readouterr().out


def test_a_crowd_is_neither_counted_nor_absent(tmp_path):
    images = [{"id": n, "file_name": saved(tmp_path, f"{n}.png", photo(n))} for n in range(3)]
    annotations = [
        {"image_id": image, "category_id": category, "bbox": [1, 1, 9, 9], "iscrowd": is_crowd}
        for image, category, is_crowd in [(0, 0, 0), (0, 1, 1), (1, 1, 0), (1, 1, 1), (2, 1, 0)]
    ]
    categories = [{"id": 0, "name": "bus"}, {"id": 1, "name": "person"}]
    (tmp_path / "coco.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    output = curated(tmp_path, {"s": {"annotation": str(tmp_path / "coco.json")}}, [ALL])
    about_people = [row for row in kept(output) if "person" in json.dumps(row.get("messages"))]
    assert {row["images"][0] for row in about_people} == {"1.png", "2.png"}
    assert [row["images"] for row in about_people if row["messages"][1]["content"].isdigit()] == [["2.png"]]


def test_a_season_is_no_sum(tmp_path):
    table = [["Season", "Heat"], ["Spring", 20], ["Summer", 90], ["Winter", 5]]
    rows = [{"image": saved(tmp_path, f"{n}.png", photo(n)), "table": table} for n in range(8)]
    extremes = {answer for question, answer in exchanges(curated(tmp_path, rows, [ALL])) if not answer.isdigit()}
    assert extremes == {"Summer", "Winter"}


def test_text_that_ocr_has_added_hides_no_label_and_made_questions_are_not_asked_about(tmp_path):
    rows = [{"image": saved(tmp_path, f"{n}.png", photo(n)), "label": label} for n, label in enumerate(["fig", "yam"])]
    rows.append({"image": "0.png", "objects": {"ref": ["stalk"], "bbox": [[1, 2, 30, 40]]}})
    rows[2]["image"] = saved(tmp_path, "2.png", photo(2))
    steps = [{"step": "ocr", "share": 1}, "templates", {"step": "templates", "name": "again"}]
    with patch.object(ocr, "read_lines", return_value=[{"text": "<bbox>", "box": [1, 2, 3, 4]}]):
        output = curated(tmp_path, rows, steps)
    assert len(trained_on(output)) == 2 + 2 * 8 + 3
