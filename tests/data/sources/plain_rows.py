"""Short ways to write `messages` rows, and to see what the model gets of a sample."""

from internvl_train.data.index.tokenizing import UNSUPERVISED, ChatFormat
from internvl_train.model.formats.tokenizer import with_image_tokens
from tests.builders import make_tokenizer

TOKENIZER = with_image_tokens(make_tokenizer())[0]


def messages(*contents, **fields):
    """Return a row whose turns alternate between the user and the assistant. A dict is a whole turn."""
    turns = [
        content if isinstance(content, dict) else {"role": ("user", "assistant")[number % 2], "content": content}
        for number, content in enumerate(contents)
    ]
    return {"messages": turns, **fields}


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text(value, **fields):
    return {"type": "text", "text": value, **fields}


def decoded(sample, model_prompt=""):
    """Return the sample's whole text, and its supervised text."""
    ids, labels = ChatFormat.of(TOKENIZER, model_prompt).outline(sample)
    return TOKENIZER.decode(ids), TOKENIZER.decode([label for label in labels if label != UNSUPERVISED])
