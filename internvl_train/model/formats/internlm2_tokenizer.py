"""InternLM2's tokenizer without its code: a SentencePiece model, some of whose pieces added tokens replace."""

import re
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from internvl_train.config.documents import read_mapping
from internvl_train.errors import UserError
from internvl_train.model.formats.pretrained import PretrainedFiles

_SPACE = "▁"
_NAMED = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}


def tokenizer_settings(model: PretrainedFiles) -> dict[str, Any]:
    file = model.folder / "tokenizer_config.json"
    return read_mapping(file) if file.is_file() else {}


def has_internlm2_tokenizer(model: PretrainedFiles) -> bool:
    kind = str(tokenizer_settings(model).get("tokenizer_class"))
    return kind.startswith("InternLM2") and (model.folder / "tokenizer.model").is_file()


def internlm2_tokenizer(model: PretrainedFiles) -> Any:
    settings, listed = tokenizer_settings(model), model.folder / "added_tokens.json"
    added = {number: {"content": text} for text, number in (read_mapping(listed) if listed.is_file() else {}).items()}
    added |= {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    backend = _backend(_read_pieces(model), {number: token["content"] for number, token in added.items()})
    for number, token in sorted(added.items()):
        options = {key: token.get(key, False) for key in ("lstrip", "rstrip", "single_word", "special")}
        backend.add_tokens([AddedToken(token["content"], normalized=False, **options)])
        if backend.token_to_id(token["content"]) != number:
            raise UserError(
                f"{model.name}: its added tokens' ids have a gap before {number}. Restore its tokenizer files."
            )
    named = {key: settings.get(key) or default for key, default in _NAMED.items()}
    named = {key: token["content"] if isinstance(token, dict) else token for key, token in named.items()}
    if settings.get("add_bos_token", True):
        start = named["bos_token"]
        backend.post_processor = processors.TemplateProcessing(
            f"{start} $A", None, [(start, backend.token_to_id(start))]
        )
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=settings.get("chat_template"), **named)


def _read_pieces(model: PretrainedFiles) -> Any:
    """As data: new releases of the sentencepiece library refuse a piece that is a null character."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    file = model.folder / "tokenizer.model"
    try:
        stored = ModelProto.FromString(file.read_bytes())
    except DecodeError:
        stored = ModelProto()
    if not stored.pieces:
        raise UserError(f"{file}: is no SentencePiece model. Download it again; a Git clone needs `git lfs pull`.")
    if stored.trainer_spec.model_type != stored.trainer_spec.BPE:
        raise UserError(f"{file}: is not a BPE model, as InternLM2's is. Restore the model's own tokenizer files.")
    if charsmap := stored.normalizer_spec.precompiled_charsmap:
        whole = (
            piece.piece for piece in stored.pieces if piece.type == piece.USER_DEFINED and _SPACE not in piece.piece
        )
        for text in (text for text in whole if normalizers.Precompiled(charsmap).normalize_str(text) != text):
            raise UserError(
                f"{file}: shields {text!r} from normalising, as InternLM2's does not. Restore the model's own."
            )
    return stored


def _backend(stored: Any, replaced: dict[int, str]) -> Tokenizer:
    vocabulary = {replaced.get(number, piece.piece): number for number, piece in enumerate(stored.pieces)}
    kept = [piece for number, piece in enumerate(stored.pieces) if number not in replaced]
    scores = {piece.piece: piece.score for piece in kept if piece.type == piece.NORMAL}
    # SentencePiece joins any two neighbours that make a piece, the piece with the highest score first.
    merges = [(text[:at], text[at:]) for text in scores for at in range(len(text) - 1, 0, -1)]
    merges = sorted((pair for pair in merges if set(pair) <= scores.keys()), key=lambda pair: -scores["".join(pair)])
    whole = sorted((piece.piece for piece in kept if piece.type == piece.USER_DEFINED), key=len, reverse=True)

    options = {"fuse_unk": True, "byte_fallback": stored.trainer_spec.byte_fallback, "ignore_merges": bool(whole)}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=stored.trainer_spec.unk_piece, **options))
    backend.normalizer = _normalizer(stored.normalizer_spec)
    if whole:
        # These are cut out and looked up as they are. The second rule keeps the text `<0x41>` from being a byte.
        patterns = ["|".join(map(re.escape, whole)), *[r"\A<(?=0x\h\h>\z)"] * stored.trainer_spec.byte_fallback]
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(one), "isolated") for one in patterns]
        )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * stored.normalizer_spec.add_dummy_prefix)
    return backend


def _normalizer(settings: Any) -> normalizers.Normalizer:
    steps: list[Any] = [normalizers.Precompiled(settings.precompiled_charsmap)] if settings.precompiled_charsmap else []
    if settings.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if settings.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
