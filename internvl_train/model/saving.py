"""Writes a model folder that stock transformers loads with its processor, without any code of ours."""

from pathlib import Path

from transformers import (
    GotOcr2ImageProcessor,
    InternVLForConditionalGeneration,
    InternVLProcessor,
    InternVLVideoProcessor,
)

from internvl_train.folders import atomic_folder
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.tokenizer import chat_template


def save_model(model: InternVLForConditionalGeneration, blueprint: Blueprint, max_tiles: int, folder: Path) -> None:
    pixels = {
        "size": {"height": blueprint.tile_size, "width": blueprint.tile_size},
        "image_mean": list(blueprint.preprocessing.mean),
        "image_std": list(blueprint.preprocessing.std),
    }
    processor = InternVLProcessor(
        image_processor=GotOcr2ImageProcessor(crop_to_patches=True, max_patches=max_tiles, **pixels),
        video_processor=InternVLVideoProcessor(**pixels),
        tokenizer=blueprint.tokenizer,
        image_seq_length=blueprint.tokens_per_tile,
        chat_template=chat_template(blueprint.system_prompt),
    )
    with atomic_folder(folder) as draft:
        model.save_pretrained(draft, max_shard_size="5GB")
        processor.save_pretrained(draft)
