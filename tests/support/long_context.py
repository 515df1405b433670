"""A tiny model whose answers can outlast any test, so that a request ends only if something ends it."""

import json
import shutil

CONTEXT = 65536
ENDLESS = {"max_tokens": None, "ignore_eos": True}


def with_long_context(model, destination):
    shutil.copytree(model, destination, dirs_exist_ok=True)
    config = json.loads((destination / "config.json").read_text())
    (destination / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    return destination
