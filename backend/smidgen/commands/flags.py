"""Every config key as a flag. ModelConfig checks the values, so a flag and a file give the same errors."""

import argparse
from pathlib import Path
from typing import Any

from smidgen.contracts.config import ModelConfig, check_owners
from smidgen.errors import ConfigError

_KEYS = [key for key in ModelConfig.model_fields if key != "model"]


def spellings(name: str) -> list[str]:
    """A flag with hyphens, and with KServe's underscores."""
    return list(dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]))


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model settings", "The keys of config.yaml. A flag overrides the file.")
    for key in _KEYS:
        field = ModelConfig.model_fields[key]
        options: dict[str, Any] = {"metavar": "VALUE", "help": f"{field.description} [{ModelConfig.allowed(key)}]"}
        if key == "adapters":
            options.update(action="append", metavar="NAME=SOURCE")
        elif key == "adapter_sources":
            options.update(action="append", metavar="FOLDER_OR_OWNER")
        elif key in ("aliases", "disable_kernels", "image_hosts"):
            options.update(action="append", metavar="NAME")
        elif key == "score_tokens":
            options.update(action="append", metavar="TOKEN")
        elif key in ("chat_template_kwargs", "sampling_defaults"):
            options.update(metavar="JSON")
        elif field.annotation is bool:
            options.update(nargs="?", const=True)
        group.add_argument(*spellings(key), **options)
        if field.annotation is bool:
            group.add_argument(*spellings(f"no_{key}"), dest=key, action="store_const", const=False)


def config_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """The config keys that were given as flags."""
    given = {key: getattr(args, key) for key in _KEYS if getattr(args, key) is not None}
    if "adapters" in given:
        pairs = [adapter.partition("=")[::2] for adapter in given["adapters"]]
        given["adapters"] = dict(pairs)
        if len(given["adapters"]) < len(pairs):
            raise ConfigError("--adapters gives one name twice")
    check_owners(given.get("adapter_sources", ()), Path())
    return given
