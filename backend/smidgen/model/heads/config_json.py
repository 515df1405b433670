"""From the config.json of an EAGLE-3, DFlash or DSpark head, in its authors' layout or that of `speculators`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from smidgen.checkpoint.json_fields import parse_json
from smidgen.contracts.config import MAX_DRAFTS
from smidgen.errors import CheckpointError
from smidgen.files.draft_head import head_kind
from smidgen.files.model_folder import read_json
from smidgen.model.families.family import QK_NORMS, named, only
from smidgen.model.families.llama import Llama
from smidgen.model.heads.dflash import DFlashSpec
from smidgen.model.heads.eagle3 import Eagle3Spec
from smidgen.model.heads.markov import MarkovKind, MarkovSpec
from smidgen.model.heads.parts import SeparateHeadSpec
from smidgen.model.layer import LayerSpec
from smidgen.model.layers import AttentionSpec, MixerSpec
from smidgen.model.rope import Rope
from smidgen.model.sites import NormSpec

_SECTIONS = ("transformer_layer_config", "eagle_config", "dflash_config")  # their keys count as the file's own
_LAYER_TYPES = ("llama", "qwen3")
_WHY_NOT = {
    "gemma4_assistant": "its layers read the served model's own KV cache, and a head is given only hidden states",
    "dflash2": "it needs convolutions and a candidate selector",
    "eagle": "EAGLE 1 and 2 have been superseded",
}


class HeadKeys(Llama):
    """The keys of a head's layers are those of a Llama or a Qwen3."""

    model_type: str = "llama"
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    num_target_layers: PositiveInt | None = None
    sliding_window: PositiveInt | None = named("swa_window_size", "sliding_window", default=None)
    partial_rotary_factor: float = 1.0
    use_aux_hidden_state: Annotated[bool, only(True)] = True
    is_neox_style: Annotated[bool, only(True)] = True
    logit_scale: Annotated[float, only(1)] = 1.0

    @property
    def head_size(self) -> int:
        return self.head_dim or (128 if self.model_type == "qwen3" else super().head_size)

    @property
    def has_qk_norms(self) -> bool:
        return self.model_type == "qwen3"

    def mixer(self, attention: AttentionSpec, index: int) -> MixerSpec:
        return super().mixer(replace(attention, qk_norms=QK_NORMS if self.has_qk_norms else None), index)

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.is_sliding(index, otherwise=False) else None

    def check_rope(self, rope: Rope) -> None:
        if rope.rope_type == "longrope":
            raise ValueError("a head cannot have longrope")

    def head(self, served_layers: int) -> SeparateHeadSpec:
        """Raises ValueError if the keys do not fit together."""
        raise NotImplementedError

    def _shared_fields(self, layers: list[LayerSpec]) -> dict[str, Any]:
        by_prefix = {f"layers.{index}": layer for index, layer in enumerate(layers)}
        return {
            "hidden_size": self.hidden_size,
            "norm": NormSpec(eps=self.norm_eps),
            "layers": by_prefix,
            "mixers": {prefix: layer.mixer for prefix, layer in by_prefix.items()},
            "vocab_size": self.vocab_size,
            "draft_vocab_size": self.draft_vocab_size or self.vocab_size,
        }


class _Eagle3Keys(HeadKeys):
    num_hidden_layers: int = 1
    eagle_aux_hidden_state_layer_ids: list[NonNegativeInt] = Field(default_factory=list)
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    def head(self, served_layers: int) -> Eagle3Spec:
        if self.num_hidden_layers != 1:
            raise ValueError(f"num_hidden_layers is {self.num_hidden_layers}, and an EAGLE-3 head must have one layer")
        if self.fc_norm and self.norm_before_fc:
            raise ValueError("fc_norm and norm_before_fc cannot both be set")
        return Eagle3Spec(
            name="EAGLE-3 head",
            taps=tuple(self.eagle_aux_hidden_state_layer_ids or (2, served_layers // 2, served_layers - 3)),
            normed_taps="each" if self.fc_norm else "together" if self.norm_before_fc else None,
            norm_before_residual=self.norm_before_residual,
            feeds_back_normed=self.norm_output,
            **self._shared_fields(list(self.spec().layers)),
        )


class _DFlashKeys(HeadKeys):
    block_size: int = Field(ge=2, le=32)
    mask_token_id: NonNegativeInt
    # `speculators` names the layers that the states enter, and the authors those that they leave.
    aux_hidden_state_layer_ids: list[NonNegativeInt] = Field(default_factory=list)
    target_layer_ids: list[Annotated[int, Field(ge=-1)]] = Field(default_factory=list)
    sample_from_anchor: bool = False
    is_causal: bool | None = named("is_causal", "causal", default=None)  # type: ignore[assignment]
    sliding_window_non_causal: bool = False
    use_swa: bool = False
    attention_value_scale: Annotated[float, only(1)] = 1.0

    @property
    def has_qk_norms(self) -> bool:
        return True

    def window(self, index: int) -> int | None:
        if not self.is_sliding(index, otherwise=self.use_swa):
            return None
        if self.sliding_window is None:
            raise ValueError(f"layer {index} has a window, but sliding_window is missing")
        # Without causality, a window ends with the block, and has `sliding_window` positions before that.
        return self.sliding_window + (0 if self._is_causal(index) else self.block_size)

    def _is_causal(self, index: int) -> bool:
        if self.is_causal is not None:
            return self.is_causal
        return self.is_sliding(index, otherwise=False) and not self.sliding_window_non_causal

    def head(self, served_layers: int) -> DFlashSpec:
        taps = self.aux_hidden_state_layer_ids or [layer + 1 for layer in self.target_layer_ids]
        if not taps:
            raise ValueError("target_layer_ids is missing")
        if self.mask_token_id >= self.vocab_size:
            raise ValueError(f"mask_token_id is {self.mask_token_id}, beyond the {self.vocab_size} of vocab_size")
        layers = list(self.spec().layers)
        first_drafting = 0 if self.sample_from_anchor else 1
        drafts = min(self.block_size - first_drafting, MAX_DRAFTS)
        return DFlashSpec(
            name="DFlash head",
            taps=tuple(taps),
            block=self.block_size,
            usual_drafts=drafts,
            most_drafts=drafts,
            mask_token=self.mask_token_id,
            causal=tuple(map(self._is_causal, range(len(layers)))),
            first_drafting=first_drafting,
            **self._shared_fields(layers),
        )


class _DSparkKeys(_DFlashKeys):
    sample_from_anchor: bool = True
    markov_rank: NonNegativeInt = 256
    markov_head_type: MarkovKind = "vanilla"

    def head(self, served_layers: int) -> DFlashSpec:
        spec = super().head(served_layers)
        markov = MarkovSpec(
            kind=self.markov_head_type,
            rank=self.markov_rank,
            hidden_size=spec.hidden_size,
            vocab_size=spec.vocab_size,
            draft_vocab_size=spec.draft_vocab_size,
        )
        return replace(spec, name="DSpark head", markov=markov if self.markov_rank else None)


_KEYS: dict[str, type[HeadKeys]] = {"eagle3": _Eagle3Keys, "dflash": _DFlashKeys, "dspark": _DSparkKeys}


def read_head_keys(folder: Path) -> HeadKeys | None:
    """None if the folder holds no head."""
    source = folder / "config.json"
    config = read_json(source)
    kind = head_kind(config)
    if kind is None:
        return None
    if kind not in _KEYS:
        why = f": {_WHY_NOT[kind]}" if kind in _WHY_NOT else ""
        raise CheckpointError(
            f"{source}: it describes a head of the kind {kind:.50}, which is not supported{why}. "
            "Use an EAGLE-3, DFlash or DSpark head, or leave draft_model out"
        )
    keys: dict[str, Any] = {}
    for section in (config, *(config.get(name) or {} for name in _SECTIONS)):
        if not isinstance(section, dict):
            raise CheckpointError(f"{source}: each of {', '.join(_SECTIONS)} must be a JSON object")
        keys |= {key: value for key, value in section.items() if value is not None}
    if (layer_type := keys.get("model_type", "llama")) not in _LAYER_TYPES:
        raise CheckpointError(
            f"{source}: the head's model_type is {layer_type!r:.50}; supported: {', '.join(_LAYER_TYPES)}"
        )
    return parse_json(_KEYS[kind], keys, source)
