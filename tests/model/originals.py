"""These functions turn the reference models into checkpoints as OpenGVLab and InternLM release them."""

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
    """Write a tokenizer like InternLM2's, whose chat tokens replace two pieces. Return the library's tokenizer."""
    trainer_options = {
        "model_type": "bpe",
        "vocab_size": 400,
        "hard_vocab_limit": False,
        "minloglevel": 2,
        "add_dummy_prefix": False,
        "remove_extra_whitespaces": False,
        "normalization_rule_name": "identity",
        "byte_fallback": True,
        "user_defined_symbols": ["[UNUSED_1]", "[UNUSED_2]", "\n", "\n\n", "▁▁▁▁"],
    }
    model = BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*CORPUS, TEXTS[2], TEXTS[5]] * 3), model_writer=model, **(trainer_options | options)
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())

    tokens = {0: "<unk>", 1: "<s>", 2: "</s>", 3: "<|im_start|>", 4: "<|im_end|>"}
    added_tokens = {str(token_id): {"content": text, "special": True} for token_id, text in tokens.items()}
    tokenizer_config = {
        "tokenizer_class": "InternLM2Tokenizer",
        "added_tokens_decoder": added_tokens,
        "chat_template": "{{ bos_token }}" + CHATML,
        "auto_map": {"AutoTokenizer": ["tokenization_internlm2.InternLM2Tokenizer", None]},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (folder / "tokenization_internlm2.py").write_text(REMOTE_CODE)
    return pieces


def save_internlm2(folder, rows=None):
    """Save a stand-alone InternLM2. With `rows`, it has a SentencePiece tokenizer with that many pieces."""
    whole = INTERNLM2 / "model"
    config = json.loads((whole / "config.json").read_text())["llm_config"]
    config["auto_map"] = {"AutoConfig": "remote.Config"}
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


def save_release(reference, folder, **changes):
    """Copy a reference model, and add remote code that must be carried along and never run."""
    auto_map = {"AutoConfig": "configuration_internvl_chat.Config", "AutoModel": "modeling_internvl_chat.Model"}
    folder = Path(copy_model(reference / "model", folder, auto_map=auto_map, **changes))
    for name in ("configuration_internvl_chat", "modeling_internvl_chat", "modeling_intern_vit", "conversation"):
        (folder / f"{name}.py").write_text(REMOTE_CODE)
    return folder
