"""The reader of PEFT's LoRA adapters. It reads all of one, or none."""

import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

import torch

from smidgen.checkpoint.adapters.experts import MIXTRAL_NAMES, ExpertModules
from smidgen.checkpoint.adapters.names import PREFIX, keys_for_images, keys_for_text, trained_names
from smidgen.checkpoint.adapters.settings import AdapterSettings
from smidgen.checkpoint.json_fields import parse_json
from smidgen.checkpoint.safetensors_bytes import load_floats
from smidgen.checkpoint.tensors import FLOATS, is_finite
from smidgen.checkpoint.zeroed import find_damage
from smidgen.contracts.config import MAX_ADAPTER_RANK
from smidgen.contracts.messages import AdapterFiles
from smidgen.errors import CheckpointError
from smidgen.weights.lora import Adapter, Lora

_HEAD = "lm_head"
# How the keys of each part end. Where there are several, the first is what PEFT writes today.
_LINEAR_PAIR = ("lora_A.weight", "lora_B.weight")
_EMBEDDING_PAIR = ("lora_embedding_A", "lora_embedding_B")
_MAGNITUDES = ("lora_magnitude_vector", "lora_magnitude_vector.weight")
_COPIES = ("weight", "base_layer.weight", "modules_to_save.weight", "original_module.weight")
_SEPARATE_EXPERT = re.compile(r"\.experts\.\d+\.(\w+)\.")


def read_adapter(
    files: AdapterFiles,
    modules: Mapping[str, tuple[int, int]],
    embedding: str,
    max_rank: int,
    experts: Sequence[ExpertModules] = (),
    max_expert_rank: int = 0,
    idle: Sequence[str] = (),
) -> Adapter:
    """`modules` gives the (outputs, inputs) of each module that can be adapted, by its name in the checkpoint.

    Routed experts are not among them. `experts` has those that can be adapted, layer by layer. A key that has any
    of `idle` in it is for a module that the model never runs.
    """
    settings = parse_json(AdapterSettings, files.settings, f"adapter {files.name}: adapter_config.json")
    reader = _Reader(files, settings, max_rank, max_expert_rank)
    reader.unread = {key: reader.unread[key] for key in keys_for_text(reader.unread, embedding, idle)}
    names = trained_names([*modules, *(layer.name for layer in experts)], reader.unread, embedding)
    head = next((name for name in modules if name.endswith(_HEAD)), None)
    tables = [names[name] for name in (embedding, head) if name in names]
    for entry in settings.modules_to_save:
        if not any(table.endswith(entry) for table in tables):
            raise reader.error(f"modules_to_save names {entry}: replacing a whole module is not supported")

    loras = {}
    copies = {}
    for name, (outputs, inputs) in modules.items():
        if lora := reader.lora(names[name], outputs, inputs, is_embedding=name == embedding):
            loras[name] = lora
        if name in (embedding, head):
            copy = reader.copy(names[name], (inputs, outputs) if name == embedding else (outputs, inputs))
            if copy is not None:
                copies[name] = copy
    for layer in experts:
        loras.update(reader.experts(layer, names[layer.name]))
    reader.refuse_unread()
    if not loras:
        raise reader.error("it has no LoRA tensors for this model")

    for name in modules:
        module = names[name]
        if settings.targets_parameter(f"{module}.weight"):
            if name not in loras:
                raise reader.error(f"target_parameters names {module}.weight, but it has no tensors for that")
            continue
        is_targeted = settings.targets(module, is_table=module in tables)
        # To tie them, PEFT takes the head out of target_modules, and saves the embedding's pair for it, transposed.
        is_tied = name == head and settings.ensure_weight_tying and embedding in loras
        if not (is_tied and name in loras):
            reader.check_targeted(module, is_targeted, has_tensors=name in loras)
    return Adapter(loras, copies)


def read_tower_loras(files: AdapterFiles, shape_of: Callable[[str], tuple[int, int] | None]) -> dict[str, Lora]:
    """What `read_adapter` leaves out for the vision tower, by the adapter's names for its linear layers."""
    settings = parse_json(AdapterSettings, files.settings, f"adapter {files.name}: adapter_config.json")
    reader = _Reader(files, settings, MAX_ADAPTER_RANK, 0)
    reader.unread = {key: reader.unread[key] for key in keys_for_images(reader.unread)}
    loras = {}
    for up_key in [key for key in reader.unread if key.endswith(_LINEAR_PAIR[1])]:
        holder = up_key.removesuffix(_LINEAR_PAIR[1])
        module = holder.removeprefix(PREFIX).rstrip(".")
        if not (settings.use_dora or reader.unread[up_key].any()):  # it was trained on text alone
            reader.unread.pop(up_key)
            reader.unread.pop(holder + _LINEAR_PAIR[0], None)
        elif (shape := shape_of(module)) and (lora := reader.lora(module, *shape)):
            loras[module] = replace(lora, unscaled_up=None)
    if reader.unread:
        raise reader.error(f"tensor {min(reader.unread)} is no LoRA of a linear layer in the vision tower")
    return loras


class _Reader:
    def __init__(self, files: AdapterFiles, settings: AdapterSettings, max_rank: int, max_expert_rank: int) -> None:
        self._name = files.name
        self._settings = settings
        self._max_rank = max_rank
        self._max_expert_rank = max_expert_rank
        self.unread = self._unpickle(files.weights) if files.is_pickle else self._load_safetensors(files.weights)
        self._expert_parts = {found[1] for found in map(_SEPARATE_EXPERT.search, self.unread) if found}

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"adapter {self._name}: {problem}")

    def lora(
        self, module: str, outputs: int, inputs: int, *, is_embedding: bool = False, is_expert: bool = False
    ) -> Lora | None:
        down_key, up_key = (f"{PREFIX}{module}.{end}" for end in (_EMBEDDING_PAIR if is_embedding else _LINEAR_PAIR))
        if down_key not in self.unread and up_key not in self.unread:
            return None
        # As a router's is, its weight may be adapted as a parameter. Patterns then see that name.
        target = f"{module}.weight" if self._settings.targets_parameter(f"{module}.weight") else module
        rank = self._settings.rank_of(target)
        saved = self.unread.get(down_key)
        if saved is not None and saved.dim() == 2 and len(saved) != rank:
            raise self.error(f"tensor {down_key} has rank {len(saved)}, but r and rank_pattern give it {rank}")
        self._check_rank(down_key, rank, is_expert)
        down = self._take(down_key, (rank, inputs))
        unscaled_up = self._take(up_key, (outputs, rank))
        scale = self._settings.scale_of(target)
        up = self._scaled(up_key, unscaled_up, scale)
        magnitudes = None
        if self._settings.use_dora:
            if is_embedding or is_expert:
                what = "a routed expert" if is_expert else "the embedding"
                raise self.error(f"use_dora is set, and tensor {down_key} adapts {what}: that is not supported")
            keys = self._present(module, _MAGNITUDES) or [f"{PREFIX}{module}.{_MAGNITUDES[0]}"]
            magnitudes = self._take(keys[0], (outputs,)).float()
        return Lora(down=down.float(), up=up, magnitudes=magnitudes, scale=scale, unscaled_up=unscaled_up)

    def experts(self, layer: ExpertModules, holder: str) -> Iterator[tuple[str, Lora]]:
        """`holder` is the layer's name for them in the adapter."""
        stacks = [stack for stack in layer.stacks if self._settings.targets_parameter(f"{holder}.{stack}")]
        # Each stack's wrapper is put around that of the one before it.
        for depth, stack in enumerate(reversed(stacks)):
            yield from self._stack(layer, stack, f"{holder}.{stack}", holder + ".base_layer" * depth)
        if not stacks:
            yield from self._separate_experts(layer, holder)

    def copy(self, module: str, shape: tuple[int, int]) -> torch.Tensor | None:
        keys = self._present(module, _COPIES)
        if not keys and self._settings.saves_whole(module):
            raise self.error(f"modules_to_save names {module}, but tensor {PREFIX}{module}.weight is missing")
        copies = [self._take(key, shape, ". An adapter cannot add tokens") for key in keys]
        for key, other in zip(keys[1:], copies[1:], strict=True):
            if not torch.equal(other.float(), copies[0].float()):
                raise self.error(f"tensor {key} differs from {keys[0]}: replacing a whole module is not supported")
        return copies[0] if copies else None

    def check_targeted(self, module: str, is_targeted: bool | None, *, has_tensors: bool) -> None:
        if has_tensors and is_targeted is False:
            raise self.error(f"it has tensors for {module}, which target_modules and its related settings leave out")
        if is_targeted and not has_tensors:
            raise self.error(f"target_modules names {module}, but it has no tensors for that module")

    def refuse_unread(self) -> None:
        if not self.unread:
            return
        key = min(self.unread)
        others = len(self.unread) - 1
        if key.endswith(_MAGNITUDES) and not self._settings.use_dora:
            raise self.error(f"tensor {key} is DoRA's, but use_dora is not set")
        if ".experts." in key and not self._max_expert_rank:
            raise self.error(
                f"tensor {key} matches no module that can be adapted. For the routed experts of a model "
                "that has them, set max_expert_adapter_rank to their rank, which keeps room for them"
            )
        raise self.error(
            f"tensor {key} matches no module that can be adapted{f' (nor do {others} more)' if others else ''}. "
            "Those are the linear layers of a mixer, an MLP, an expert and a router, the embedding and the head"
        )

    def _separate_experts(self, layer: ExpertModules, holder: str) -> Iterator[tuple[str, Lora]]:
        if not self._expert_parts:  # then target_modules may name up_proj, and mean only that of other MLPs
            return
        spellings = {} if self._expert_parts.isdisjoint(MIXTRAL_NAMES.values()) else MIXTRAL_NAMES
        for index, (part, shape) in product(range(layer.count), layer.shapes.items()):
            module = f"{holder}.{index}.{spellings.get(part, part)}"
            lora = self.lora(module, *shape, is_expert=True)
            self.check_targeted(module, self._settings.targets(module, is_table=False), has_tensors=bool(lora))
            if lora:
                yield layer.module(index, part), lora

    def _stack(self, layer: ExpertModules, stack: str, parameter: str, wrapper: str) -> Iterator[tuple[str, Lora]]:
        a_key, b_key = (f"{PREFIX}{wrapper}.{end}" for end in _LINEAR_PAIR)
        if a_key not in self.unread:
            raise self.error(f"target_parameters names {parameter}, but tensor {a_key} is missing")
        if self._settings.use_dora:
            raise self.error(f"use_dora is set, which PEFT does not apply to {parameter} of target_parameters")
        rank = self._settings.rank_of(parameter)
        self._check_rank(a_key, rank, is_expert=True)
        parts = layer.stacks[stack]
        outputs, inputs = layer.shapes[parts[0]]
        outputs *= len(parts)
        # Versions of PEFT differ in which side lora_A has. The shapes tell, unless the matrix is square.
        a_reads_inputs = self.unread[a_key].shape[-1:] != (outputs,)
        if inputs == outputs:
            a_reads_inputs = layer.a_reads_inputs(self._settings.version)
        a_side, b_side = (inputs, outputs) if a_reads_inputs else (outputs, inputs)
        hint = f" for {parameter}, with {layer.count} experts at rank {rank}"
        a = self._take(a_key, (layer.count * rank, a_side), hint)
        b = self._take(b_key, (b_side, layer.count * rank), hint)
        scale = self._settings.scale_of(parameter)
        self._scaled(*((b_key, b) if a_reads_inputs else (a_key, a)), scale)
        return layer.split(stack, a, b, scale=scale, a_reads_inputs=a_reads_inputs)

    def _check_rank(self, key: str, rank: int, is_expert: bool) -> None:
        if is_expert and rank > self._max_expert_rank:
            raise self.error(f"tensor {key} has rank {rank}, over max_expert_adapter_rank ({self._max_expert_rank})")
        if not is_expert and rank > self._max_rank:
            raise self.error(f"tensor {key} has rank {rank}, over max_adapter_rank ({self._max_rank})")

    def _scaled(self, key: str, tensor: torch.Tensor, scale: float) -> torch.Tensor:
        scaled = tensor.float() * scale
        if not is_finite(scaled):
            raise self.error(f"tensor {key} overflows at the scale that lora_alpha gives it ({scale:g})")
        return scaled

    def _present(self, module: str, ends: tuple[str, ...]) -> list[str]:
        keys = (f"{PREFIX}{module}.{end}" for end in ends)
        return [key for key in keys if key in self.unread]

    def _take(self, key: str, shape: tuple[int, ...], hint: str = "") -> torch.Tensor:
        if key not in self.unread:
            raise self.error(f"tensor {key} is missing")
        tensor = self.unread.pop(key)
        if tensor.shape != shape:
            raise self.error(f"tensor {key} has shape {list(tensor.shape)}, but the model needs {list(shape)}{hint}")
        if tensor.dtype not in FLOATS:
            raise self.error(f"tensor {key} is {tensor.dtype}, not float32, float16 or bfloat16")
        if not is_finite(tensor):
            raise self.error(f"tensor {key} holds NaN or infinity")
        return tensor.detach().contiguous()

    def _load_safetensors(self, content: bytes) -> dict[str, torch.Tensor]:
        try:
            tensors = load_floats(content)
        except ValueError as error:
            raise self.error(f"adapter_model.safetensors: {error}") from None
        damage = find_damage(io.BytesIO(content))
        if damage and any(tensor.any() for tensor in tensors.values()):  # one that is all zero is a placeholder
            raise self.error(f"adapter_model.safetensors {damage}")
        return tensors

    def _unpickle(self, content: bytes) -> dict[str, torch.Tensor]:
        try:
            tensors = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise anything, and torch's text advises an unsafe load
            raise self.error(
                f"adapter_model.bin is damaged, or holds more than tensors ({type(error).__name__})"
            ) from None
        if not isinstance(tensors, dict):
            raise self.error(f"adapter_model.bin holds a {type(tensors).__name__}, not tensors by name")
        for key, tensor in tensors.items():
            is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.is_nested
            if not (isinstance(key, str) and is_dense and tensor.is_cpu):
                raise self.error(f"{key!r} in adapter_model.bin is not a plain tensor with a name")
        return tensors
