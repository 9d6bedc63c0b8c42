"""The special tokens that data and model must agree on."""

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
