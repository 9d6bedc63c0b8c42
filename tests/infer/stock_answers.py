"""Prints a model's answers as JSON, using transformers alone. Arguments: MODEL IMAGE_FOLDER ROWS.jsonl"""

import json
import sys
from pathlib import Path

from transformers import AutoModelForImageTextToText, AutoProcessor

folder, root, rows_file = sys.argv[1:]
model = AutoModelForImageTextToText.from_pretrained(folder)
processor = AutoProcessor.from_pretrained(folder)
answers = []
for row in map(json.loads, Path(rows_file).read_text().splitlines()):
    content = [{"type": "image", "path": str(Path(root) / row["image"])}] if row["image"] else []
    content.append({"type": "text", "text": row["conversations"][0]["value"].removeprefix("<image>\n")})
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    output = model.generate(**inputs, max_new_tokens=40)
    answers.append(processor.decode(output[0, inputs["input_ids"].shape[1] :]))
assert not [name for name in sys.modules if name.startswith("internvl_")]
print(json.dumps(answers))
