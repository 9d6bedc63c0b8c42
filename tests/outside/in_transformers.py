"""Prints the ids, pixels and last logits that this environment's transformers gets. Arguments: MODEL IMAGE QUESTION"""

import json
import sys

import transformers

folder, image, question = sys.argv[1:]
model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
processor = transformers.AutoProcessor.from_pretrained(folder)
content = [{"type": "image", "path": image}, {"type": "text", "text": question}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
)
seen = {"ids": inputs["input_ids"][0], "pixels": inputs["pixel_values"], "logits": model(**inputs).logits[0, -1]}
print(json.dumps({name: tensor.tolist() for name, tensor in seen.items()} | {"version": transformers.__version__}))
