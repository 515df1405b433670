"""Which device a worker computes on."""

import logging
from pathlib import Path

import torch

from smidgen.config import ModelConfig
from smidgen.errors import ConfigError
from smidgen.runner import host

log = logging.getLogger(__name__)

NVIDIA_DRIVER = Path("/dev/nvidiactl")


def choose_device(config: ModelConfig) -> torch.device:
    if config.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    cause = f"torch {torch.__version__} {'finds no usable GPU' if torch.version.cuda else 'was built without CUDA'}"
    if config.device == "cuda":
        raise ConfigError(f"device is cuda, but {cause}; allowed here: auto, cpu")
    if config.device == "auto" and NVIDIA_DRIVER.exists():
        log.warning("Serving on the CPU: this machine has an NVIDIA driver, but %s.", cause)
    torch.set_num_threads(min(torch.get_num_threads(), host.core_limit() or torch.get_num_threads()))
    return torch.device("cpu")
