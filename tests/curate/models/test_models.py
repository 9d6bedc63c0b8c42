"""Steps with tiny, random local models give what stock transformers gives for one sample at a time."""

import math
import shutil
from unittest.mock import patch

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from internvl_train.curate.models import encoders, local_generation
from internvl_train.curate.models.judges import Quality
from internvl_train.curate.models.request import Request
from internvl_train.curate.synthesis.recaption import Recaption
from internvl_train.errors import UserError
from tests.builders import REFERENCE, jolt, make_tokenizer, row, save_whole, write_truncated_image
from tests.curate.curating import curated, encoded, invoice, photo, prose, rejected, saved, scores

SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = SHAPE | {"image_size": 16, "patch_size": 8}


def save_siglip(folder):
    torch.manual_seed(0)
    tokenizer = make_tokenizer()
    text = SHAPE | {"vocab_size": len(tokenizer), "max_position_embeddings": 16}
    config = transformers.SiglipConfig(text_config=text, vision_config=VISION)
    jolt(transformers.SiglipModel(config)).save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_classifier(folder, labels, **settings):
    torch.manual_seed(0)
    config = transformers.ViTConfig(**VISION, id2label=dict(enumerate(labels)), **settings)
    jolt(transformers.ViTForImageClassification(config)).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return str(folder)


def pixels(name, picture):
    return transformers.AutoImageProcessor.from_pretrained(name)(picture, return_tensors="pt")


@torch.no_grad()
def test_similarity_is_the_cosine_of_captions_only_and_a_new_threshold_asks_no_model(tmp_path):
    name = save_siglip(tmp_path / "siglip")
    model = transformers.SiglipModel.from_pretrained(name)
    tokenizer = make_tokenizer()
    captions = ["Red.", "A Blue circle.", prose(0)]
    expected = []
    for number, caption in enumerate(captions):
        texts = tokenizer(caption.lower(), padding="max_length", max_length=16, truncation=True, return_tensors="pt")
        logit = model(**texts, **pixels(name, photo(number))).logits_per_image
        expected.append(float((logit - model.logit_bias) / model.logit_scale.exp()))
    images = [saved(tmp_path, f"{number}.png", photo(number)) for number in range(3)]
    rows = [
        {"image": images[0], "caption": captions[0]},
        row("Give a brief description of the image.", captions[1], "Sure?", "Yes.", image=images[1]),
        row("请描述这张图片。", captions[2], image=images[2]),
        row("How many?", "Two.", image=images[0]),
        row("Describe the man's hat in the image.", "Red.", image=images[0]),
        row("Describe the picture.", "Two.", image=images[:2]),
        row("Describe the picture.", "Cut.", image=write_truncated_image(tmp_path / "cut.png")),
    ]
    step = {"step": "similarity", "model": name, "at_least": -1}
    assert scores(curated(tmp_path, rows, [step]), "similarity") == pytest.approx(
        [*expected, None, None, None], abs=1e-4
    )
    with patch.object(encoders, "load_model", side_effect=AssertionError):
        output = curated(tmp_path, rows, [step | {"at_least": min(expected) + 1e-3}])
    assert rejected(output) == {expected.index(min(expected)) + 1: "similarity", 7: "read"}


@torch.no_grad()
def test_perplexity_is_that_of_each_text_alone(tmp_path, parts):
    model = transformers.AutoModelForCausalLM.from_pretrained(parts["llm"])
    answers = [prose(seed, 3 + 9 * seed) for seed in range(3)]
    encoded_answers = [make_tokenizer()(answer, return_tensors="pt").input_ids[:, :90] for answer in answers]
    expected = [math.exp(model(ids, labels=ids).loss) for ids in encoded_answers]
    rows = [row("?", answer) for answer in [*answers, "A"]]
    step = {"step": "perplexity", "model": parts["llm"], "max_tokens": 90}
    output = curated(tmp_path, rows, [step])
    assert scores(output, "perplexity") == [*(pytest.approx(score, rel=1e-4) for score in expected), None]
    output = curated(tmp_path, rows, [step | {"at_most": max(expected) - 0.1}])
    assert rejected(output).keys() == {expected.index(max(expected)) + 1}


@pytest.mark.parametrize(
    ("labels", "problem", "score_of"),
    [
        (["safe", "Gore", "nsfw"], None, lambda logits: logits.softmax(0)[1:].sum()),
        (["safe", "Gore", "nsfw"], "multi_label_classification", lambda logits: logits.sigmoid()[1:].max()),
        (["beauty"], "regression", lambda logits: logits[0]),
    ],
)
@torch.no_grad()
def test_a_classifier_gates_on_a_samples_worst_picture(tmp_path, labels, problem, score_of):
    name = save_classifier(tmp_path / "gate", labels, problem_type=problem)
    model = transformers.ViTForImageClassification.from_pretrained(name)
    picture_scores = [float(score_of(model(**pixels(name, photo(number))).logits[0])) for number in range(3)]
    images = [saved(tmp_path, f"{number}.png", photo(number)) for number in range(3)]
    rows = [row("?", "x", image=images[0]), row("?", "x"), row("?", "x", image=images)]
    step = {"step": "classifier", "model": name, "labels": ["gore", "nsfw"] if labels[1:] else [], "batch_size": 3}
    for bound, worst in (({"at_most": 99}, max), ({"at_least": -99}, min)):
        sample_scores = scores(curated(tmp_path, rows, [step | bound]), "classifier")
        assert sample_scores == pytest.approx([picture_scores[0], None, worst(picture_scores)], abs=1e-4)


def test_a_model_that_does_not_suit_its_step_is_refused(tmp_path, parts):
    gate = save_classifier(tmp_path / "gate", ["safe", "nsfw"])
    rows = [{"image": saved(tmp_path, "a.png", photo(0)), "caption": "x"}]
    headless = shutil.copytree(parts["vision"], tmp_path / "headless")
    pickled = shutil.copytree(gate, tmp_path / "pickled")
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    for step, model, message in [
        ({"step": "classifier", "labels": "nsfww"}, gate, "no label `nsfww`. Did you mean `nsfw`"),
        ({"step": "classifier"}, gate, "has several labels"),
        ({"step": "classifier"}, pickled, "with safetensors weights"),
        ({"step": "classifier"}, headless, "has no weights for classifier"),
        ({"step": "similarity"}, gate, "does not embed both"),
    ]:
        with pytest.raises(UserError, match=message):
            curated(tmp_path, rows, [step | {"model": str(model), "at_least": 0}])


def test_embeddings_have_the_last_word_on_near_copies(tmp_path, parts):
    text = prose(0, 60)
    rows = [
        row("?", "x", image=saved(tmp_path, "a.png", invoice(1234))),
        row("?", "x", image=saved(tmp_path, "b.png", invoice(1274))),
        row("?", text),
        row("?", f"Well, {text}"),
    ]
    models = {"step": "duplicates", "image_model": save_siglip(tmp_path / "siglip"), "text_model": parts["llm"]}
    assert rejected(curated(tmp_path, rows, ["duplicates"])).keys() == {4}
    assert rejected(curated(tmp_path, rows, [models | {"embedding_similarity": 0.9}])).keys() == {2, 4}
    assert rejected(curated(tmp_path, rows, [models | {"embedding_similarity": 1}])).keys() <= {2}
    assert encoders.picture_similarity(models["image_model"], photo(0), photo(1)) < 0.999


@pytest.mark.parametrize("has_pictures", [False, True])
def test_a_batch_gives_each_prompt_the_reply_that_it_gets_alone(tmp_path, parts, has_pictures):
    name = str(save_whole({"path": str(REFERENCE / "model")}, tmp_path / "vlm")) if has_pictures else parts["llm"]
    jpegs = [encoded(photo(number), "JPEG") if has_pictures else None for number in range(3)]
    requests = [
        Request(prose(number, 1 + 4 * number), [jpeg] if jpeg else [], number) for number, jpeg in enumerate(jpegs)
    ]
    processor = transformers.AutoProcessor.from_pretrained(name)
    auto_class = transformers.AutoModelForImageTextToText if has_pictures else transformers.AutoModelForCausalLM
    model = auto_class.from_pretrained(name)
    expected = []
    for request in requests:
        content = request.prompt
        if has_pictures:
            (tmp_path / "a.jpg").write_bytes(request.pictures[0])
            content = [
                {"type": "image", "image": Image.open(tmp_path / "a.jpg")},
                {"type": "text", "text": request.prompt},
            ]
        messages = [{"role": "user", "content": content}]
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        expected.append(processor.decode(ids, skip_special_tokens=True))

    def reply_texts(temperature, batch, cache_name):
        step = Recaption(model=name, temperature=temperature)
        return [reply.text for reply in step.bound_to(tmp_path / cache_name).ask(batch, max_new_tokens=6)]

    assert reply_texts(0, requests, "greedy") == expected
    sampled = reply_texts(1, requests, "together")
    assert sampled == [reply_texts(1, [request], "apart")[0] for request in requests] != expected
    with patch.object(local_generation, "load_model", side_effect=AssertionError):
        assert reply_texts(1, requests, "apart") == sampled


def test_the_noise_samples_by_the_softmax_at_that_temperature():
    logits = torch.tensor([0.0, 1.0, 2.0])
    add_noise = local_generation._GumbelNoise(list(range(5000)), 0.7, torch.device("cpu"))
    drawn = add_noise(None, logits.expand(5000, 3)).argmax(1)
    assert (drawn.bincount() / 5000).tolist() == pytest.approx((logits / 0.7).softmax(0).tolist(), abs=0.02)


def test_a_judge_that_talks_nonsense_or_lacks_room_sends_samples_to_review(tmp_path, parts):
    step = {"step": "repetition", "model": parts["llm"], "max_new_tokens": 4}
    with pytest.raises(UserError, match="Nothing is left"):
        curated(tmp_path, [row("?", "x"), row("?", prose(0, 1000))], [step])
    assert rejected(tmp_path / "out") == {}
    assert rejected(tmp_path / "out", "undecided.jsonl").keys() == {1, 2}
    (reply,) = Quality(model=parts["llm"]).bound_to(tmp_path).ask([Request("x " * 3000)], max_new_tokens=4)
    assert "the model has room for 2,044" in reply.refusal
