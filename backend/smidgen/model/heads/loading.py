"""Builds one rank's part of a head, beside the decoder that it drafts for."""

import logging
from dataclasses import replace

import torch

from smidgen.errors import CheckpointError
from smidgen.model.decoder import Decoder
from smidgen.model.draft_head import Head, LoadedHead, Served, StoredHead
from smidgen.model.forward import KVNeed
from smidgen.model.sharding import Shard
from smidgen.model.site_loader import SiteLoader

log = logging.getLogger(__name__)


def with_head(decoder: Decoder, stored: StoredHead, sites: SiteLoader, rounding: str | None) -> Decoder:
    """An optional head that some rank cannot read is left out by all."""
    selector = decoder.ops.selector
    fitted_graphs = selector.fits_cuda_graphs
    head = None
    cause = "another rank cannot read it"
    try:
        head = _build(decoder, stored, sites, rounding)
    except CheckpointError as error:
        if not stored.is_optional:
            raise CheckpointError(f"draft_model: {error}") from None
        cause = str(error)
    if stored.is_optional and fitted_graphs and not selector.fits_cuda_graphs:
        head = None
        cause = "with its kernels, no step could run in a CUDA graph"
    if decoder.group.smallest(int(head is not None)):
        assert head
        rounded = f", with its dense weights rounded to {rounding}" if rounding else ""
        log.info("The %s drafts%s. speculate: 0 turns it off.", stored.spec.name, rounded)
        return replace(decoder, draft_head=LoadedHead(stored.spec, head))
    selector.fits_cuda_graphs = fitted_graphs
    log.warning("The %s is left out, so it cannot draft: %s.", stored.spec.name, cause)
    return without_head(decoder)


def without_head(decoder: Decoder) -> Decoder:
    return replace(decoder, draft_head=None, vocabulary=decoder.vocabulary._replace(for_drafts=None))


def _build(decoder: Decoder, stored: StoredHead, sites: SiteLoader, rounding: str | None) -> Head:
    spec = stored.spec
    checkpoint = stored.checkpoint.rounding_to(rounding)
    scales = {}
    if decoder.ops.target.fp8_cache:
        needs = zip(spec.mixers, spec.caches(Shard(), decoder.max_context), strict=True)
        scales = {prefix: torch.ones(2, need.kv_heads) for prefix, need in needs if isinstance(need, KVNeed)}
    served = Served(decoder.embed, decoder.draft_logits)
    head = spec.build(spec.placement(checkpoint, decoder.shard), sites.over(checkpoint, scales), served)
    spec.require_all_read(checkpoint)
    return head
