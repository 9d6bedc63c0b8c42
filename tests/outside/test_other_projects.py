"""Other projects' own code must make of a saved model what training did. `make test-outside` installs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import InternVLVisionConfig, InternVLVisionModel

from internvl_train import api
from internvl_train.config import ModelConfig
from internvl_train.data.media.files import MediaFile
from internvl_train.data.sources.rows.placing import question_sample
from internvl_train.infer.prompts import build_prompt
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.formats.loading import load_model
from internvl_train.model.pixel_normalization import Normalize
from tests.builders import (
    READABLE_GRADIENT,
    REFERENCE,
    read_lines,
    run,
    save_llm,
    save_whole,
    tiles_of,
    write_config,
    write_source,
)
from tests.launching import TIMEOUT_SECONDS
from tests.model.originals import INTERNLM2
from tests.oracle import relative_error
from tests.pairs import IMAGES, PAIRS, gradients_of_step

pytestmark = pytest.mark.outside
ENVIRONMENTS = Path(os.environ.get("OUTSIDE_ENVIRONMENTS", ".outside")).absolute()
IMAGE = REFERENCE / "images" / "a.png"
QUESTION = "What is this?"
# pillow and torchvision resize to within 2 of 255 of each other.
PIXEL_TOLERANCE = 2 / 255 / 0.224 + 1e-5
# Both servers need a release's code for the original layout, but their preprocessing reads only this class of it.
CONFIG_CLASS = """
from transformers import PreTrainedConfig

class Config(PreTrainedConfig):  # InternLM2ForCausalLM, Qwen2ForCausalLM
    model_type = "internvl_chat"

    def __init__(self, vision_config=None, llm_config=None, **others):
        self.vision_config = PreTrainedConfig(**vision_config or {})
        self.llm_config = self.text_config = PreTrainedConfig(**llm_config or {})
        super().__init__(**others)
"""


def python(environment, *arguments):
    program = ENVIRONMENTS / environment / "bin" / "python" if environment else sys.executable
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    result = subprocess.run(
        [program, *arguments], env=variables, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_same_prompt(environment, script, served, trained):
    """Return what the other side saw."""
    seen = json.loads(python(environment, Path(__file__).with_name(script), served, IMAGE, QUESTION).splitlines()[-1])
    blueprint = read_blueprint(ModelConfig(path=str(trained)))
    prompt = build_prompt(question_sample(QUESTION, [MediaFile(str(IMAGE))]), blueprint)
    pixels = Normalize(blueprint.preprocessing)(tiles_of(prompt))
    assert seen["ids"] == prompt.ids.tolist()
    their_pixels = torch.tensor(seen["pixels"])
    if not their_pixels.is_floating_point():  # vLLM normalizes the original layout's on the GPU.
        their_pixels = Normalize(blueprint.preprocessing)(their_pixels)
    torch.testing.assert_close(their_pixels, pixels, atol=PIXEL_TOLERANCE, rtol=0)
    return seen


def saved(folder, kind):
    """Return a model in the transformers layout, with a system prompt and a RoPE base that no default has."""
    llms = {
        "with a BOS": lambda: save_llm(folder / "llm", "llama", "pieces", rope_theta=5e5),
        "assembled": lambda: save_llm(folder / "llm", "qwen2"),
        "experts": lambda: save_llm(
            folder / "llm", "qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=16, rope_theta=1e6
        ),
    }
    wholes = {"qwen2": REFERENCE / "model", "internlm2": INTERNLM2 / "model"}
    settings = {"path": str(wholes[kind])} if kind in wholes else {"vision": str(wholes["qwen2"]), "llm": llms[kind]()}
    return save_whole(settings | {"system_prompt": "Be brief."}, folder / "model")


@pytest.mark.parametrize("kind", ["qwen2", "internlm2", "with a BOS", "experts"])
def test_transformers_4_gets_our_ids_pixels_and_logits(tmp_path, kind):
    folder = saved(tmp_path, kind)
    seen = assert_same_prompt("transformers4", "in_transformers.py", folder, folder)
    assert seen["version"].startswith("4.55")
    model = load_model(read_blueprint(ModelConfig(path=str(folder))), torch.float32)
    logits = model(input_ids=torch.tensor([seen["ids"]]), pixel_values=torch.tensor(seen["pixels"])).logits[0, -1]
    torch.testing.assert_close(torch.tensor(seen["logits"]), logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", ["transformers", "original"])
@pytest.mark.parametrize("kind", ["internlm2", "assembled"])
@pytest.mark.parametrize("server", ["vllm", "lmdeploy"])
def test_a_servers_preprocessing_gives_our_ids_and_pixels(tmp_path, server, kind, layout):
    trained = served = saved(tmp_path, kind)
    if layout == "original":
        code = tmp_path / "code"
        code.mkdir()
        (code / "config.json").write_text(json.dumps({"auto_map": {"AutoConfig": "configuration.Config"}}))
        (code / "configuration.py").write_text(CONFIG_CLASS)
        served = api.export(trained, tmp_path / "served", layout="original", code_from=code).folder
    assert_same_prompt(server, f"in_{server}.py", served, trained)


def test_llama_cpp_converts_the_llm_and_the_vit_of_the_original_layout(tmp_path, monkeypatch):
    """Its converter takes only tokenizers that it knows, so this downloads a real LLM."""
    # It knows the projector's layer 3 only if the ViT has as many.
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 4}
    InternVLVisionModel(InternVLVisionConfig(**sizes, image_size=56, attention_bias=True)).save_pretrained(
        tmp_path / "vit"
    )
    parts = {"vision": str(tmp_path / "vit"), "llm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    trained = save_whole(parts | {"system_prompt": "Be brief."}, tmp_path / "model")
    original = api.export(trained, tmp_path / "original", layout="original").folder
    monkeypatch.syspath_prepend(ENVIRONMENTS / "llama.cpp" / "gguf-py")
    from gguf import GGUFReader

    def convert(folder, *options):
        python(
            None,
            ENVIRONMENTS / "llama.cpp" / "convert_hf_to_gguf.py",
            folder,
            "--outfile",
            tmp_path / "out.gguf",
            *options,
        )
        return GGUFReader(tmp_path / "out.gguf")

    fields = convert(original).fields
    assert fields["llama.rope.freq_base"].contents() == 100_000
    assert "Be brief." in fields["tokenizer.chat_template"].contents()
    assert convert(original, "--mmproj").fields["clip.projector_type"].contents() == "internvl"


def test_trl_has_the_same_mpo_loss_and_gradient(tmp_path, whole_model):
    """In step 2 the rewards are no longer zero, while BCO's running mean, which TRL lacks, still is."""
    rows = [pair | {"image": str(IMAGES / pair["image"])} for pair in PAIRS if isinstance(pair.get("image"), str)]
    train = READABLE_GRADIENT | {"objective": "mpo", "learning_rate": 1e-3, "packs_per_step": 1}
    source = {"pairs": write_source(tmp_path / "pairs.jsonl", rows)}
    folder = run(write_config(tmp_path, source, {"path": str(whole_model)}, train=train))
    policy = api.export(folder / "checkpoints" / "step-1", tmp_path / "policy").folder
    orders = {"model": policy, "reference": whole_model, "rows": rows, "gradients": tmp_path / "gradients"}
    orders["settings"] = {"per_device_train_batch_size": len(rows), "max_grad_norm": 1e9}
    (tmp_path / "orders.json").write_text(json.dumps(orders, default=str))
    output = python("trl", Path(__file__).with_name("in_trl.py"), tmp_path / "orders.json")

    theirs = json.loads(output.splitlines()[-1])["logs"][0]
    ours = read_lines(folder / "metrics.jsonl")[1]
    assert abs(ours["reward_margin"]) > 0.1
    keys = {"loss": "loss", "reward_margin": "rewards/margins", "reward_accuracy": "rewards/accuracies"}
    assert [ours[key] for key in keys] == pytest.approx([theirs[key] for key in keys.values()], rel=1e-4)
    assert relative_error(gradients_of_step(folder, 2), load_file(tmp_path / "gradients")) < 1e-4
