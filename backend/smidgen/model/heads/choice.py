"""Which head drafts, how many tokens, and in which format. The worker and the plan both take that here."""

import logging
from pathlib import Path

from smidgen.checkpoint import Checkpoint
from smidgen.contracts.config import ModelConfig
from smidgen.errors import CheckpointError, ConfigError
from smidgen.model.draft_head import HeadSpec, StoredHead
from smidgen.model.heads.opening import open_head
from smidgen.model.sharding import Shard
from smidgen.model.sites import ExpertsSite, MlpSite
from smidgen.model.spec import ModelSpec

log = logging.getLogger(__name__)

_USUAL_DRAFTS = 4  # of a draft model


def choose_head(
    config: ModelConfig, spec: ModelSpec, checkpoint: Checkpoint, draft_folder: Path | None
) -> StoredHead | None:
    if draft_folder:
        try:
            return open_head(draft_folder, spec, config.tensor_parallel, checkpoint.tensors.device)
        except (CheckpointError, ConfigError) as error:
            raise type(error)(f"draft_model: {error}") from None
    if spec.mtp and spec.mtp.is_declared and _wants_own_head(config) and not spec.mtp.is_in(checkpoint):
        log.info("config.json names an MTP head, but the files lack it, so it cannot draft.")
    return own_head(config, spec, checkpoint)


def own_head(config: ModelConfig, spec: ModelSpec, checkpoint: Checkpoint) -> StoredHead | None:
    """The one that the model's checkpoint comes with, if it is to draft."""
    if spec.mtp and _wants_own_head(config) and spec.mtp.is_in(checkpoint):
        return StoredHead(spec.mtp, checkpoint, is_optional=True)
    return None


def _wants_own_head(config: ModelConfig) -> bool:
    return config.speculate != 0 and config.draft_model is None and config.proposer == "auto"


def without_own_head(config: ModelConfig) -> ModelConfig:
    """As if the checkpoint had none."""
    return config.replace(proposer="ngram") if config.speculate else config.replace(speculate=0)


def most_drafts(config: ModelConfig, head: HeadSpec | None) -> int:
    """What `speculate` comes to."""
    if head:
        wanted = config.speculate or head.usual_drafts
        return min(wanted, head.most_drafts or wanted)
    if config.speculate is None:
        return _USUAL_DRAFTS if config.draft_model or config.proposer == "ngram" else 0
    return config.speculate


def rounding_for(spec: ModelSpec, checkpoint: Checkpoint) -> str | None:
    """The scheme for a head's dense weights. They get as few bits as the model's own, and so take the same kernels."""
    if not checkpoint.is_stored_quantized:
        return None if checkpoint.quantization == "none" else checkpoint.quantization
    found = []
    for layer, place in zip(spec.layers, spec.placements(checkpoint, Shard()), strict=True):
        for site in layer.feed_forward.tensors(place) if layer.feed_forward else ():
            if isinstance(site, ExpertsSite) and site.is_stacked:
                mlp = site.mlps[0]
                found.append(checkpoint.stacked_metadata(mlp.down, site.count, *mlp.shapes[mlp.down]))
            elif isinstance(site, ExpertsSite | MlpSite):
                mlp = site if isinstance(site, MlpSite) else site.mlps[0]
                found.append(checkpoint.stored_metadata(mlp.down, *mlp.shapes[mlp.down]))
        if weight := next((each for each in found if each.coding != "dense"), None):
            return "int4" if weight.bits == 4 else "fp8" if weight.coding == "float" else "int8"
    return None
