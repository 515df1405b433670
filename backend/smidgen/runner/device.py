"""Which device a worker computes on."""

import logging
import os
from pathlib import Path

import torch

from smidgen import host
from smidgen.config import ModelConfig
from smidgen.errors import ConfigError

log = logging.getLogger(__name__)

NVIDIA_DRIVER = Path("/dev/nvidiactl")


def ranks_share(device: torch.device) -> bool:
    """Whether the ranks on a machine all compute on this one device. On a GPU that is slow, and meant for tests."""
    return device.type == "cpu" or os.environ.get("SMIDGEN_SHARE_GPU") == "1"


def choose_device(config: ModelConfig, local_rank: int = 0, local_size: int = 1) -> torch.device:
    """For one of the `local_size` ranks on this machine."""
    if config.device != "cpu" and torch.cuda.is_available():
        if local_size == 1 or ranks_share(torch.device("cuda")):
            return torch.device("cuda", torch.cuda.current_device())
        if (count := torch.cuda.device_count()) < local_size:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            raise ConfigError(
                f"tensor_parallel is {config.tensor_parallel}, which needs {local_size} GPUs on this machine, but "
                f"torch finds {count}" + (f" (CUDA_VISIBLE_DEVICES is {visible})" if visible else "")
            )
        torch.cuda.set_device(local_rank)  # before anything takes memory on the first GPU
        return torch.device("cuda", local_rank)
    cause = f"torch {torch.__version__} {'finds no usable GPU' if torch.version.cuda else 'was built without CUDA'}"
    if config.device == "cuda":
        raise ConfigError(f"device is cuda, but {cause}; allowed here: auto, cpu")
    if config.device == "auto" and NVIDIA_DRIVER.exists():
        log.warning("Serving on the CPU: this machine has an NVIDIA driver, but %s.", cause)
    cores = min(torch.get_num_threads(), host.core_limit() or torch.get_num_threads())
    torch.set_num_threads(max(cores // local_size, 1))
    return torch.device("cpu")
