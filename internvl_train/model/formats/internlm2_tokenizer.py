"""This module rebuilds InternLM2's tokenizer as a fast tokenizer, without running its code.

That tokenizer is a SentencePiece BPE model, some of whose pieces are replaced by added tokens. InternLM3's, which
InternVL3-9B has, works in the same way.
"""

import re
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from internvl_train.errors import UserError
from internvl_train.model.formats.pretrained import PretrainedFiles

# SentencePiece writes a space as this character.
_SPACE = "▁"
_DEFAULT_SPECIAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
_ADDED_TOKEN_FLAGS = ("lstrip", "rstrip", "single_word", "special")
# This matches the `<` of text that is spelled like a byte piece, such as `<0x41>`.
_BYTE_LOOKALIKE = r"\A<(?=0x\h\h>\z)"
# This matches leading, trailing and repeated spaces.
_EXTRA_SPACES = r"\A +| +\z|(?<= ) +"


def has_internlm2_tokenizer(files: PretrainedFiles) -> bool:
    tokenizer_class = str(files.read_optional_json("tokenizer_config.json").get("tokenizer_class"))
    return tokenizer_class.startswith(("InternLM2", "InternLM3")) and (files.folder / "tokenizer.model").is_file()


def load_internlm2_tokenizer(files: PretrainedFiles) -> Any:
    """Return a fast tokenizer that gives the ids which InternLM2's code would."""
    settings = files.read_optional_json("tokenizer_config.json")
    added_tokens = _read_added_tokens(files, settings)
    added_texts = {token_id: token["content"] for token_id, token in added_tokens.items()}
    backend = _build_backend(_read_sentencepiece_model(files), added_texts)

    for token_id, token in sorted(added_tokens.items()):
        flags = {flag: token.get(flag, False) for flag in _ADDED_TOKEN_FLAGS}
        backend.add_tokens([AddedToken(token["content"], normalized=False, **flags)])
        if backend.token_to_id(token["content"]) != token_id:
            raise UserError(
                f"{files.name}: its added tokens' ids have a gap before {token_id}. Restore its tokenizer files."
            )

    special_tokens = {}
    for role, default in _DEFAULT_SPECIAL_TOKENS.items():
        special_token = settings.get(role) or default
        special_tokens[role] = special_token["content"] if isinstance(special_token, dict) else special_token
    if settings.get("add_bos_token", True):
        bos = special_tokens["bos_token"]
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", pair=None, special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=settings.get("chat_template"), **special_tokens
    )


def _read_added_tokens(files: PretrainedFiles, settings: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """Return the added tokens by id. Two files can list them, and the tokenizer's config overrules the other."""
    added_tokens = {}
    for text, token_id in files.read_optional_json("added_tokens.json").items():
        added_tokens[token_id] = {"content": text}
    for token_id, token in settings.get("added_tokens_decoder", {}).items():
        added_tokens[int(token_id)] = token
    return added_tokens


def _read_sentencepiece_model(files: PretrainedFiles) -> Any:
    """Return `tokenizer.model` as a protobuf message.

    It is read as data, as new releases of the sentencepiece library refuse a piece that is a null character.
    """
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    file = files.folder / "tokenizer.model"
    try:
        proto = ModelProto.FromString(file.read_bytes())
    except DecodeError:
        proto = ModelProto()
    if not proto.pieces:
        raise UserError(f"{file}: is no SentencePiece model. Download it again; a Git clone needs `git lfs pull`.")
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        raise UserError(f"{file}: is not a BPE model, as InternLM2's is. Restore the model's own tokenizer files.")
    shielded = _first_shielded_piece(proto)
    if shielded is not None:
        raise UserError(
            f"{file}: shields {shielded!r} from normalising, as InternLM2's does not. Restore the model's own."
        )
    return proto


def _first_shielded_piece(proto: Any) -> str | None:
    """Return a user-defined piece that SentencePiece would leave as it is, but that our normalizer would change."""
    charsmap = proto.normalizer_spec.precompiled_charsmap
    if not charsmap:
        return None
    for piece in proto.pieces:
        if piece.type != piece.USER_DEFINED or _SPACE in piece.piece:
            continue
        if normalizers.Precompiled(charsmap).normalize_str(piece.piece) != piece.piece:
            return str(piece.piece)
    return None


def _build_backend(proto: Any, added_texts: dict[int, str]) -> Tokenizer:
    """Return the SentencePiece model as a BPE tokenizer. An added token replaces the piece that has its id."""
    vocabulary = {added_texts.get(piece_id, piece.piece): piece_id for piece_id, piece in enumerate(proto.pieces)}
    pieces = [piece for piece_id, piece in enumerate(proto.pieces) if piece_id not in added_texts]
    scores = {piece.piece: piece.score for piece in pieces if piece.type == piece.NORMAL}
    user_defined = [piece.piece for piece in pieces if piece.type == piece.USER_DEFINED]
    byte_fallback = proto.trainer_spec.byte_fallback

    bpe = models.BPE(
        vocabulary,
        _derive_merges(scores),
        unk_token=proto.trainer_spec.unk_piece,
        fuse_unk=True,
        byte_fallback=byte_fallback,
        ignore_merges=bool(user_defined),
    )
    backend = Tokenizer(bpe)
    backend.normalizer = _build_normalizer(proto.normalizer_spec)
    if user_defined:
        backend.pre_tokenizer = _build_pre_tokenizer(user_defined, byte_fallback)
    backend.decoder = _build_decoder(proto.normalizer_spec)
    return backend


def _derive_merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """Return the BPE merges. SentencePiece joins any two neighbours that make a piece, the highest score first."""
    merges = []
    for piece in scores:
        for cut in range(len(piece) - 1, 0, -1):
            left = piece[:cut]
            right = piece[cut:]
            if left in scores and right in scores:
                merges.append((left, right))
    return sorted(merges, key=lambda pair: -scores["".join(pair)])


def _build_normalizer(normalizer_spec: Any) -> normalizers.Normalizer:
    steps: list[Any] = []
    if normalizer_spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(normalizer_spec.precompiled_charsmap))
    if normalizer_spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(_EXTRA_SPACES), ""))
    if normalizer_spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    steps.append(normalizers.Replace(" ", _SPACE))
    return normalizers.Sequence(steps)


def _build_pre_tokenizer(user_defined: list[str], byte_fallback: bool) -> pre_tokenizers.PreTokenizer:
    """Return a pre-tokenizer that cuts out user-defined pieces, which `ignore_merges` then looks up as they are."""
    longest_first = sorted(user_defined, key=len, reverse=True)
    patterns = ["|".join(re.escape(piece) for piece in longest_first)]
    if byte_fallback:  # That lookup would otherwise take the text `<0x41>` for a byte.
        patterns.append(_BYTE_LOOKALIKE)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns])


def _build_decoder(normalizer_spec: Any) -> decoders.Decoder:
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if normalizer_spec.add_dummy_prefix:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence(steps)
