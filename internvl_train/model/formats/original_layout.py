"""These are the names and config keys of the original layout, which its reader and its writers share.

It is the layout of OpenGVLab's `InternVLChatModel` and `InternVisionModel`. "Upstream" is their code.
"""

from internvl_train.model.formats import internlm2
from internvl_train.model.formats.chat_template import ChatStyle
from internvl_train.model.formats.tensor_names import HEAD, LLM, RenameRules

WHOLE_MODEL_TYPE = "internvl_chat"
# Both InternViTs, the 300M and the 6B, carry this type.
VIT_MODEL_TYPE = "intern_vit_6b"
LLM_TYPES = ("qwen2", "qwen3", "qwen3_moe", "llama", internlm2.MODEL_TYPE)

# As `select_layer`, this makes the projector read the ViT's output.
LAST_LAYER = -1
# Only this version of the pixel shuffle (`ps_version`) is supported.
PIXEL_SHUFFLE_VERSION = "v2"
# Servers replace this with an image's tokens.
IMAGE_MARKER = "<image>"

_INTERNVL2_STYLE = ChatStyle(
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。",
    after_turn="",
)
# These are upstream's conversation templates that are ChatML, by a config's `template`.
TEMPLATES = {
    "internvl2_5": ChatStyle(
        "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
    ),
    "internlm2-chat": _INTERNVL2_STYLE,
    "Hermes-2": _INTERNVL2_STYLE,
}
# Only InternVL3.5-Flash has tensors with these prefixes.
FLASH_PREFIXES = ("mlp2.", "gating.", "pooling_before_gating.")

# Only these keys are taken, as a stored config also holds dozens of generation defaults that transformers 5 refuses
# to save.
LLM_CONFIG_KEYS = (
    "attention_bias",
    "attention_dropout",
    "bos_token_id",
    "decoder_sparse_step",
    "eos_token_id",
    "head_dim",
    "hidden_act",
    "hidden_size",
    "initializer_range",
    "intermediate_size",
    "layer_types",
    "max_position_embeddings",
    "max_window_layers",
    "mlp_bias",
    "mlp_only_layers",
    "moe_intermediate_size",
    "norm_topk_prob",
    "num_attention_heads",
    "num_experts",
    "num_experts_per_tok",
    "num_hidden_layers",
    "num_key_value_heads",
    "num_local_experts",
    "pad_token_id",
    "rms_norm_eps",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "sliding_window",
    "tie_word_embeddings",
    "use_sliding_window",
    "vocab_size",
)
# These keys mean the same in both layouts.
VIT_CONFIG_KEYS = (
    "attention_dropout",
    "hidden_act",
    "hidden_size",
    "image_size",
    "intermediate_size",
    "layer_norm_eps",
    "num_attention_heads",
    "num_hidden_layers",
    "patch_size",
)

VISION_PREFIX = "vision_model."
PROJECTOR_PREFIX = "mlp1."
LLM_PREFIX = "language_model."

# These rules lead from a tensor's name after its part's prefix to transformers' name. Writing inverts them.
VIT_NAMES: RenameRules = {
    "^embeddings.class_embedding": "^embeddings.cls_token",
    "^embeddings.position_embedding": "^embeddings.position_embeddings",
    "^embeddings.patch_embedding.": "^embeddings.patch_embeddings.projection.",
    "^encoder.layers.": "^encoder.layer.",
    ".attn.proj.": ".attn.projection_layer.",
    ".attn.": ".attention.",
    ".norm1.": ".layernorm_before.",
    ".norm2.": ".layernorm_after.",
    ".ls": ".lambda_",
}
PROJECTOR_NAMES: RenameRules = {"^0.": "^layer_norm.", "^1.": "^linear_1.", "^3.": "^linear_2."}
LLM_NAMES: RenameRules = {"^model.": "^" + LLM, "^lm_head.weight": "^" + HEAD}
