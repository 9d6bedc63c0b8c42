"""Trains with TRL's DPOTrainer under MPO's three terms, in TRL's own environment. A benchmark runs it too.

The argument is a JSON file of orders. The last line that it prints has each step's log, and when the step ended.
"""

import json
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset, Image, List
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import DPOConfig, DPOTrainer

orders = json.loads(Path(sys.argv[1]).read_text())
processor = AutoProcessor.from_pretrained(orders["model"])


def as_texts(row):
    """As plain texts, the answers end with their end marker. As turns, TRL would also count the line break after it."""
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]}]
    return {
        "images": [row["image"]],
        "prompt": processor.apply_chat_template(question, add_generation_prompt=True),
        "chosen": row["chosen"] + "<|im_end|>",
        "rejected": row["rejected"] + "<|im_end|>",
    }


class Watcher(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_pre_optimizer_step(self, args, state, control, model, **others):
        if "gradients" in orders:
            gradients = {name: one.grad.contiguous() for name, one in model.named_parameters() if one.grad is not None}
            save_file(gradients, orders["gradients"])

    def on_train_begin(self, *arguments, **others):
        self.times.append(time.monotonic())

    on_step_end = on_train_begin


policy, reference = (
    AutoModelForImageTextToText.from_pretrained(orders[key], dtype=torch.float32) for key in ("model", "reference")
)
settings = {
    "output_dir": str(Path(sys.argv[1]).with_name("trl")),
    "loss_type": ["sigmoid", "bco_pair", "sft"],
    "loss_weights": [0.8, 0.2, 1.0],
    "num_train_epochs": 1,
    "max_length": None,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
}
watcher = Watcher()
trainer = DPOTrainer(
    policy,
    reference,
    DPOConfig(**settings | orders["settings"]),
    train_dataset=Dataset.from_list(list(map(as_texts, orders["rows"]))).cast_column("images", List(Image())),
    processing_class=processor,
    callbacks=[watcher],
)
trainer.train()
print("\n" + json.dumps({"logs": trainer.state.log_history, "times": watcher.times}))
