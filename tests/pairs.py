"""Preference pairs for the tests, and the independent answer for them: two stock models and the plain formulas."""

import torch
import torch.nn.functional as F
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.builders import REFERENCE, row
from tests.oracle import answer_positions, checkpoint_state, stock_inputs

IMAGES = REFERENCE / "images"
PAIRS = [
    {"image": "a.png", "question": "What is this?", "chosen": "A red circle.", "rejected": "A red square, I think."},
    {"image": "b.png", "question": "Describe it.", "chosen": "The stripes are blue. " * 4, "rejected": "No."},
    {"question": "Count to three.", "chosen": "1 2 3", "rejected": "1 2 4"},
    {"image": ["a.png", "c.png"], "question": "Same?", "chosen": "条纹", "rejected": "Yes"},
    {"image": "c.png", "question": "What is this?", "chosen": "Stripes.", "rejected": "A circle."},
]
TERM_WEIGHTS = {"dpo": (1, 0, 0), "mpo": (0.8, 0.2, 1)}


def stock_model(folder, weights=None):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    assert not model.load_state_dict(weights or {}, strict=False).unexpected_keys
    return model


def answer_log_probs(model, processor, pair, side):
    """Of each token of one answer, from a whole chat of its own, with full logits."""
    inputs = stock_inputs(processor, row(pair["question"], pair[side], image=pair.get("image")), IMAGES, max_tiles=6)
    ids = inputs["input_ids"][0]
    positions = torch.tensor(answer_positions(ids.tolist(), processor.tokenizer))
    return -F.cross_entropy(model(**inputs).logits[0, positions - 1], ids[positions], reduction="none")


def stock_step(folder, weights, pairs, objective, delta, beta=0.1):
    """Return the figures and the gradients of one step of the model with these weights, against the folder's own."""
    processor = AutoProcessor.from_pretrained(folder)
    policy, reference = stock_model(folder, weights), stock_model(folder).requires_grad_(False)
    rewards = {}
    for side in ("rejected", "chosen"):
        own, others = ([answer_log_probs(one, processor, pair, side) for pair in pairs] for one in (policy, reference))
        rewards[side] = beta * torch.stack([one.sum() - other.sum() for one, other in zip(own, others, strict=True)])
    chosen, rejected = rewards["chosen"], rewards["rejected"]
    terms = {
        "dpo_loss": -F.logsigmoid(chosen - rejected).mean(),
        "bco_loss": (-F.logsigmoid(chosen - delta) - F.logsigmoid(delta - rejected)).mean(),
        "sft_loss": -torch.cat(own).mean(),
    }
    figures = {
        "loss": sum(weight * term for weight, term in zip(TERM_WEIGHTS[objective], terms.values(), strict=True)),
        "reward_chosen": chosen.mean(),
        "reward_rejected": rejected.mean(),
        "reward_margin": (chosen - rejected).mean(),
        "reward_accuracy": (chosen > rejected).float().mean(),
    } | (terms if objective == "mpo" else {})
    figures["loss"].backward()
    gradients = {name: parameter.grad for name, parameter in policy.named_parameters()}
    return {key: value.item() for key, value in figures.items()}, gradients


def gradients_of_step(run_folder, step):
    """Without clipping, each step adds a tenth of its gradient to nine tenths of Adam's first moment."""
    before, after = (checkpoint_state(run_folder, number, "exp_avg") for number in (step - 1, step))
    return {name: (after[name] - 0.9 * before[name]) * 10 for name in after}
