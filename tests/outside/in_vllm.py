"""Prints the ids and pixels that vLLM's chat endpoint would give its engine. Arguments: MODEL IMAGE QUESTION"""

import json
import sys

from PIL import Image
from vllm.config import DeviceConfig, ModelConfig, VllmConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.renderers.registry import renderer_from_config

folder, image, question = sys.argv[1:]
model_config = ModelConfig(folder, max_model_len=1024, dtype="float32", mm_processor_cache_gb=0, trust_remote_code=True)
renderer = renderer_from_config(VllmConfig(model_config, device_config=DeviceConfig("cpu")))
content = [{"type": "image_pil", "image_pil": Image.open(image)}, {"type": "text", "text": question}]
request = ChatCompletionRequest(model=folder, messages=[])
_, (prompt,) = renderer.render_chat(
    [[{"role": "user", "content": content}]],
    request.build_chat_params(),
    request.build_tok_params(model_config),
)
tensors = prompt["mm_kwargs"]["image"][0].get_data()
(pixels,) = (tensor for name, tensor in tensors.items() if name.startswith("pixel_values"))
print(json.dumps({"ids": prompt["prompt_token_ids"], "pixels": pixels.tolist()}))
