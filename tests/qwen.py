"""Tiny models of native resolution, saved by stock transformers, and the independent answer for them."""

import json
from functools import cache

import av
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, Qwen2Tokenizer
from transformers.video_utils import VideoMetadata

from tests.builders import jolt, make_tokenizer
from tests.oracle import answer_positions

FAMILIES = ("qwen2_5_vl", "qwen3_vl")
PICTURE_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
# As in the released models' templates, nothing stands between the parts of a message.
TEMPLATE = (
    "{% if messages[0]['role'] != 'system' %}{{ '<|im_start|>system\nBe brief.<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' }}"
    "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for part in m['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<|vision_start|><|' + part['type'] + '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# A tile of the config is 3 tokens a side, and an image may have 6 of those.
TILE_SIDE = 3
MAX_TILES = 6


def tile_size(family):
    return TILE_SIDE * (28 if family == "qwen2_5_vl" else 32)


def save_qwen(folder, family, **text_settings):
    """Qwen2.5-VL has windows of 2 tokens a side, and an untied head. Qwen3-VL has two DeepStack layers, and is tied."""
    torch.manual_seed(3)
    bpe = json.loads(make_tokenizer().backend_tokenizer.to_str())["model"]
    tokenizer = Qwen2Tokenizer(bpe["vocab"], [tuple(pair) for pair in bpe["merges"]])
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>", *PICTURE_TOKENS]})
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(PICTURE_TOKENS), strict=True))

    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    text = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
    text |= {"num_key_value_heads": 2, "vocab_size": len(tokenizer), "rope_parameters": rope}
    text |= {"bos_token_id": 0, "eos_token_id": tokenizer.eos_token_id, **text_settings}
    vit = {"depth": 3, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 64}
    token_pixels = (tile_size(family) // TILE_SIDE) ** 2
    tile_pixels = tile_size(family) ** 2
    image_size = {"shortest_edge": 4 * token_pixels, "longest_edge": MAX_TILES * tile_pixels}
    if family == "qwen2_5_vl":
        vit |= {"window_size": 56, "fullatt_block_indexes": [1], "tokens_per_second": 2}
        config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vit, **ids)
        video_size = {"shortest_edge": token_pixels, "longest_edge": tile_pixels}
        processor = transformers.Qwen2_5_VLProcessor(
            transformers.Qwen2VLImageProcessor(size=image_size),
            tokenizer,
            transformers.Qwen2VLVideoProcessor(size=video_size, cap_pixels_per_frame=False),
            chat_template=TEMPLATE,
        )
    else:
        vit |= {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
        text |= {"head_dim": 16}
        config = transformers.Qwen3VLConfig(text_config=text, vision_config=vit, tie_word_embeddings=True, **ids)
        video_size = {"shortest_edge": token_pixels, "longest_edge": 96 * tile_pixels}
        processor = transformers.Qwen3VLProcessor(
            transformers.Qwen2VLImageProcessor(
                size=image_size, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
            ),
            tokenizer,
            transformers.Qwen3VLVideoProcessor(size=video_size, cap_pixels_per_frame=True, max_video_tokens=9),
            chat_template=TEMPLATE,
        )
    jolt(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def write_media(folder):
    """Write noise of many shapes, so that a misplaced pixel shows. Each video is as long as its name says."""
    rng = np.random.default_rng(0)
    for name, (height, width) in {"wide": (90, 400), "tall": (700, 333), "small": (20, 31), "odd": (141, 99)}.items():
        Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8)).save(folder / f"{name}.png")
    for frames, fps, (height, width) in [(6, 2, (64, 160)), (4, 10, (96, 48)), (24, 3, (48, 64))]:
        with av.open(str(folder / f"{frames}.mkv"), "w") as container:
            stream = container.add_stream("ffv1", fps, width=width, height=height, pix_fmt="bgr0")
            for pixels in rng.integers(256, size=(frames, height, width, 3), dtype=np.uint8):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())
    return folder


def chat(*turns):
    """A turn is a list of texts and file names. Return the row as InternVL's format has it, and the messages."""
    messages = []
    row = {"conversations": []}
    for number, parts in enumerate(turns):
        content = []
        texts = []
        for part in parts:
            kind = {".png": "image", ".mkv": "video"}.get(part[-4:], "text")
            content.append({"type": kind, kind: part})
            texts.append(part if kind == "text" else f"<{kind}>")
            if kind != "text":
                row.setdefault(kind, []).append(part)
        row["conversations"].append({"from": ("human", "gpt")[number % 2], "value": "\n".join(texts)})
        messages.append({"role": ("user", "assistant")[number % 2], "content": content})
    return row, messages


CHATS = [
    chat(["wide.png", "What is this?"], ["It is a red circle."]),
    chat(["What is this?", "tall.png"], ["Stripes."], ["Describe the picture."], ["The stripes are blue."]),
    chat(["small.png", "odd.png", "Same?"], ["No."], ["And", "wide.png", "this?"], ["Yes."]),
    chat(["Count."], ["1 2 3"]),
    chat(["6.mkv", "What happens?"], ["Nothing."]),
    chat(["Look:", "4.mkv", "odd.png", "Is it there?"], ["条纹"]),
]


@cache
def stock_processor(folder):
    return AutoProcessor.from_pretrained(folder)


def stock_inputs(folder, messages, root, generation=False, frame_numbers=None):
    """A video gives all its frames, unless their numbers are given. Several images share the limit."""
    processor = stock_processor(folder)
    parts = [part for message in messages for part in message["content"]]
    media = {}
    if images := [Image.open(root / part["image"]) for part in parts if part["type"] == "image"]:
        size = dict(processor.image_processor.size)
        size["longest_edge"] = size["longest_edge"] // MAX_TILES * (MAX_TILES // len(images))
        media |= {"images": images, "images_kwargs": {"size": size}}
    for path in (root / part["video"] for part in parts if part["type"] == "video"):
        with av.open(str(path)) as container:
            fps = float(container.streams.video[0].average_rate)
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        numbers = frame_numbers or list(range(len(frames)))
        metadata = VideoMetadata(total_num_frames=len(frames), fps=fps, frames_indices=numbers)
        media |= {
            "videos": [frames[numbers]],
            "videos_kwargs": {"video_metadata": [metadata], "do_sample_frames": False},
        }
    text = processor.apply_chat_template(messages, add_generation_prompt=generation)
    return processor(text=text, return_tensors="pt", **media)


def stock_model(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def answer_losses(model, folder, messages, root):
    inputs = stock_inputs(folder, messages, root)
    ids = inputs["input_ids"][0]
    positions = torch.tensor(answer_positions(ids.tolist(), stock_processor(folder).tokenizer))
    model.base_model.rope_deltas = None  # It would apply the last sample's to one without pictures.
    return F.cross_entropy(model(**inputs).logits[0, positions - 1], ids[positions], reduction="none")


def stock_loss(model, folder, root):
    """Return the square-averaged loss of `CHATS`, one at a time, with full logits."""
    losses = [answer_losses(model, folder, messages, root) for _, messages in CHATS]
    return sum(one.sum() / len(one) ** 0.5 for one in losses) / sum(len(one) ** 0.5 for one in losses)
