"""The special tokens that data and model must agree on."""

from typing import Any

TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
IMAGE_START = "<img>"
IMAGE_END = "</img>"
# The model puts one of an image's features in the place of each of these.
IMAGE_CONTEXT = "<IMG_CONTEXT>"
# transformers' processor demands this one. It is only a placeholder and has no embedding row.
VIDEO = "<video>"

# The order fixes their ids.
ADDED_TOKENS = (IMAGE_START, IMAGE_END, IMAGE_CONTEXT, "<quad>", "</quad>", "<ref>", "</ref>", "<box>", "</box>")
# The numbers between `<box>` and `</box>` run from 0 to this, across the picture and down it.
BOX_SCALE = 1000
# Labelling tools and detectors let a box reach past the edge by this share. One that reaches further is in other units.
BOX_OVERSHOOT = 0.05

# A sample's tools are listed between these two texts at the end of its system prompt, as one line of JSON each.
BEFORE_TOOLS = "# Tools\n\nThese functions can be called:\n<tools>\n"
AFTER_TOOLS = (
    "\n</tools>\n\nTo call one, write its name and its arguments as JSON between <tool_call> and </tool_call>."
)


def starting_token(tokenizer: Any) -> str:
    """Return the BOS that a transformers tokenizer puts before a text, or "" if it adds none."""
    adds_bos = tokenizer("").input_ids[:1] == [tokenizer.bos_token_id]
    return str(tokenizer.bos_token) if adds_bos else ""
