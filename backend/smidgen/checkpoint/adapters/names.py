"""What an adapter calls the checkpoint's modules. That depends on the transformers that it was trained in."""

import re
from collections.abc import Collection

PREFIX = "base_model.model."
# A multimodal model keeps its text half under one of these.
_OLD_ROOT = "language_model."
_NEW_ROOT = "model.language_model."
_NOT_FOR_TEXT = re.compile(
    r"base_model\.model\.(model\.)?"
    r"(vision_tower|audio_tower|visual|multi_modal_projector|mm_projector|embed_vision|embed_audio)\."
)
# As uploads have it, and as transformers 5 has it in memory.
_RENAMED = (
    ("backbone.", "model."),
    (".block_sparse_moe.", ".mlp."),
    (".moe.experts", ".experts"),
)


def keys_for_text(keys: Collection[str], embedding: str, idle: Collection[str]) -> list[str]:
    """No text meets the other halves of a multimodal model, nor the modules that have any of `idle` in their names."""
    running = (key for key in keys if not any(part in key for part in idle))
    return [key for key in running if not (_is_multimodal(embedding) and _NOT_FOR_TEXT.match(key))]


def keys_for_images(keys: Collection[str]) -> list[str]:
    return [key for key in keys if (found := _NOT_FOR_TEXT.match(key)) and "audio" not in found[0]]


def trained_names(modules: Collection[str], keys: Collection[str], embedding: str) -> dict[str, str]:
    """Each module's name in the model that the adapter was trained on, which its keys and patterns use."""
    names = _multimodal_names(modules, keys) if _is_multimodal(embedding) else {name: name for name in modules}
    names = _with_root_of(names, keys, embedding)
    for uploaded, in_memory in _RENAMED:
        names = {name: trained.replace(uploaded, in_memory, 1) for name, trained in names.items()}
        if any(uploaded in key for key in keys):
            names = {name: trained.replace(in_memory, uploaded, 1) for name, trained in names.items()}
    return names


def _with_root_of(names: dict[str, str], keys: Collection[str], embedding: str) -> dict[str, str]:
    """An embedding model is saved and trained with or without a head, and only with one its names begin `model.`."""
    if "." not in embedding and any(key.startswith(f"{PREFIX}model.") for key in keys):
        return {name: f"model.{trained}" for name, trained in names.items()}
    if any(key.startswith(f"{PREFIX}layers.") for key in keys):
        return {name: trained.removeprefix("model.") for name, trained in names.items()}
    return names


def _is_multimodal(embedding: str) -> bool:
    return embedding.startswith((_OLD_ROOT, _NEW_ROOT))


def _multimodal_names(modules: Collection[str], keys: Collection[str]) -> dict[str, str]:
    names = {name: name.removeprefix(_OLD_ROOT).replace(_NEW_ROOT, "model.") for name in modules}
    if any(key.startswith(PREFIX + _OLD_ROOT) for key in keys):
        return {name: _OLD_ROOT + text for name, text in names.items()}
    if any(key.startswith(PREFIX + _NEW_ROOT) for key in keys):
        return {name: re.sub(r"^model\.", _NEW_ROOT, text) for name, text in names.items()}
    return names
