"""Encoder-only models, which most embedders and rerankers of the hub are. config.json is enough to refuse one."""

import contextlib
from pathlib import Path
from typing import Any

from smidgen.errors import CheckpointError
from smidgen.files.model_folder import read_json

# By model_type.
_ENCODERS = {
    "albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra", "eurobert", "gte",
    "jina_embeddings_v3", "llama_bidirec", "longformer", "modernbert", "mpnet", "neobert", "new", "nomic_bert",
    "roberta", "xlm-roberta", "xlm-roberta-xl",
}  # fmt: skip


def refuse_encoder_on_hub(folder: Path, repo: str) -> None:
    """When only its config.json has been fetched. Any other fault of that file is left to those who read it whole."""
    config = {}
    with contextlib.suppress(CheckpointError):
        config = read_json(folder / "config.json")
    refuse_encoder(config, f"{repo}/config.json")


def refuse_encoder(config: dict[str, Any], source: object) -> None:
    """`source` is what to call the config.json."""
    model_type = str(config.get("model_type"))
    architectures = str(config.get("architectures") or "")
    if model_type in _ENCODERS or "ForMaskedLM" in architectures:
        named = f" ({architectures})" if architectures else ""
        raise CheckpointError(
            f"{source}: model_type is {model_type!r}{named}, an encoder-only model, which is not supported. "
            "Embeddings and reranking are served from decoder models, such as Qwen3-Embedding and Qwen3-Reranker"
        )
