"""Prints the ids and pixels that LMDeploy would give its engine. Arguments: MODEL IMAGE QUESTION"""

import json
import sys

import torch
from lmdeploy.model import HFChatTemplate
from lmdeploy.tokenizer import Tokenizer
from lmdeploy.vl.model.builder import load_vl_model
from PIL import Image

folder, image, question = sys.argv[1:]
model = load_vl_model(folder, backend="pytorch", trust_remote_code=True)
model.mm_feature_dtype = torch.float32
content = [{"type": "image", "data": Image.open(image)}, {"type": "text", "text": question}]
messages = model.preprocess([{"role": "user", "content": content}])
template = HFChatTemplate(folder, trust_remote_code=True)
inputs = model.to_pytorch(messages, template, Tokenizer(folder, trust_remote_code=True))
print(json.dumps({"ids": inputs["input_ids"], "pixels": inputs["multimodal"][0]["pixel_values"].tolist()}))
