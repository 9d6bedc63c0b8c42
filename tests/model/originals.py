"""Checkpoints as OpenGVLab and InternLM release them, made from the reference models."""

import json
from io import BytesIO
from pathlib import Path

import sentencepiece
import torch
from safetensors.torch import load_file, save_file

from tests.builders import CHATML, CORPUS, REFERENCES, copy_model

INTERNLM2 = REFERENCES / "internlm2_vit6b"
TEXTS = [
    *CORPUS,
    "Hello,  world!\n\n  Two spaces, a\ttab and 12345.",
    " leading and trailing ",
    "图片里有一只猫。🙂 naïve ＡＢ",
    "aaaaaaa the the thethe",
    "\n<0x41>\n",
    "def f(x):\n        return x\n",
]
REMOTE_CODE = "raise SystemExit('the remote code ran')  # LlamaForCausalLM, InternLM2ForCausalLM\n"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_sentencepiece(folder, **options):
    """As InternLM2's: its chat tokens replace the last pieces. Returns the library's own tokenizer."""
    settings = {"add_dummy_prefix": False, "remove_extra_whitespaces": False, "normalization_rule_name": "identity"}
    settings |= {"byte_fallback": True, "user_defined_symbols": ["[UNUSED_1]", "[UNUSED_2]", "\n", "\n\n", "▁▁▁▁"]}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*CORPUS, TEXTS[2], TEXTS[5]] * 3),
        model_writer=(model := BytesIO()),
        **{"model_type": "bpe", "vocab_size": 400, "hard_vocab_limit": False, "minloglevel": 2} | settings | options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    tokens = {0: "<unk>", 1: "<s>", 2: "</s>", 3: "<|im_start|>", 4: "<|im_end|>"}
    added = {str(number): {"content": text, "special": True} for number, text in tokens.items()}
    settings = {
        "tokenizer_class": "InternLM2Tokenizer",
        "added_tokens_decoder": added,
        "chat_template": "{{ bos_token }}" + CHATML,
    }
    settings["auto_map"] = {"AutoTokenizer": ["tokenization_internlm2.InternLM2Tokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenization_internlm2.py").write_text(REMOTE_CODE)
    return pieces


def save_internlm2(folder, rows=None):
    """Stand-alone. With `rows`, it has that vocabulary and a SentencePiece tokenizer."""
    whole = INTERNLM2 / "model"
    config = json.loads((whole / "config.json").read_text())["llm_config"] | {
        "auto_map": {"AutoConfig": "remote.Config"}
    }
    copy_model(whole, folder)
    stored = load_file(whole / "model.safetensors")
    tensors = {
        name.removeprefix("language_model."): stored[name] for name in stored if name.startswith("language_model.")
    }
    if rows:
        (folder / "tokenizer.json").unlink()
        (folder / "special_tokens_map.json").unlink()
        write_sentencepiece(folder, vocab_size=rows)
        tensors |= {name: torch.randn(rows, 32) / 9 for name in ("output.weight", "model.tok_embeddings.weight")}
        config |= {"vocab_size": rows, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def released(reference, folder, **changes):
    """With code that must be carried along and never run."""
    auto_map = {"AutoConfig": "configuration_internvl_chat.Config", "AutoModel": "modeling_internvl_chat.Model"}
    folder = Path(copy_model(reference / "model", folder, auto_map=auto_map, **changes))
    for name in ("configuration_internvl_chat", "modeling_internvl_chat", "modeling_intern_vit", "conversation"):
        (folder / f"{name}.py").write_text(REMOTE_CODE)
    return folder
