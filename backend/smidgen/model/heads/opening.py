"""Opens a head that `draft_model` names, and refuses one that was made for another model."""

from dataclasses import replace
from pathlib import Path

import torch

from smidgen.checkpoint import Checkpoint
from smidgen.checkpoint.tensors import HEADERS_ONLY, INDICES
from smidgen.contracts.config import check_degree
from smidgen.errors import CheckpointError, ConfigError
from smidgen.model.draft_head import StoredHead
from smidgen.model.heads.config_json import HeadKeys, read_head_keys
from smidgen.model.heads.parts import SeparateHeadSpec
from smidgen.model.spec import ModelSpec

_AUTHORS_LAYER = "midlayer"  # what EAGLE's own code calls layers.0


def open_head(folder: Path, served: ModelSpec, ranks: int, device: torch.device) -> StoredHead | None:
    """None if the folder holds no head."""
    keys = read_head_keys(folder)
    if keys is None:
        return None
    try:
        spec = keys.head(len(served.layers))
    except (ValueError, CheckpointError) as error:
        raise CheckpointError(f"{folder / 'config.json'}: {error}") from None
    if differences := _differences(keys, spec, served):
        raise ConfigError(f"the {spec.name} in {folder} was made for another model: {'; '.join(differences)}")
    check_degree(ranks, *min((layer.rank_limit for layer in spec.layers.values()), key=lambda limit: limit.available))
    checkpoint = Checkpoint(folder, "auto", device)
    checkpoint.ignore("confidence_head.")  # DSpark's guess at acceptance, which the scheduler measures instead
    return StoredHead(_as_stored(spec, checkpoint), checkpoint)


def _differences(keys: HeadKeys, spec: SeparateHeadSpec, served: ModelSpec) -> list[str]:
    layers = len(served.layers)
    sizes = [
        ("hidden_size", spec.hidden_size, served.hidden_size),
        ("target_hidden_size", keys.target_hidden_size, served.hidden_size),
        ("vocab_size", spec.vocab_size, served.vocab_size),
        ("num_target_layers", keys.num_target_layers, layers),
    ]
    differences = [f"its {key} is {own}, and the model's is {size}" for key, own, size in sizes if own and own != size]
    if not 0 <= min(spec.taps) <= max(spec.taps) <= layers:
        differences.append(f"it reads the states that enter layers {list(spec.taps)}, and the model has {layers}")
    return differences


def _as_stored(spec: SeparateHeadSpec, checkpoint: Checkpoint) -> SeparateHeadSpec:
    """With what only the tensors' names tell."""
    if checkpoint.holds(f"{_AUTHORS_LAYER}.hidden_norm"):
        layers = {_AUTHORS_LAYER: spec.layers["layers.0"]}
        spec = replace(spec, layers=layers, mixers={_AUTHORS_LAYER: spec.mixers["layers.0"]})
    has_small_vocabulary = spec.draft_vocab_size != spec.vocab_size
    return replace(
        spec,
        has_own_embedding=checkpoint.holds("embed_tokens"),
        has_own_output=has_small_vocabulary or checkpoint.holds("lm_head"),
        draft_tokens=_draft_tokens(spec, checkpoint) if has_small_vocabulary else None,
    )


def _draft_tokens(spec: SeparateHeadSpec, checkpoint: Checkpoint) -> torch.Tensor | None:
    tensors = checkpoint.tensors
    shape = tensors.checked_shape("d2t", (spec.draft_vocab_size,), INDICES)
    if tensors.device == HEADERS_ONLY:
        return None
    tokens = tensors.read_on_cpu("d2t", shape, INDICES) + torch.arange(spec.draft_vocab_size)
    if tokens.min() < 0 or tokens.max() >= spec.vocab_size or len(tokens.unique()) < len(tokens):
        raise tensors.error("d2t", f"must take each draft token to another of the model's {spec.vocab_size} tokens")
    return tokens
