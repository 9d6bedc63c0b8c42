sources:
  chats: {annotation: rows.jsonl}
  captions: {annotation: captions.tar}
output_dir: out
