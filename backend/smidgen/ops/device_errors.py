"""What an exception from torch or a compiler really means."""

import re

import torch

# Other failures mention memory too: an illegal memory access, or a kernel that wants too much shared memory.
_FAILED_ALLOCATION = re.compile(
    r"CUDA( error:|\]:)? out of memory|Cuda failure 2 |_STATUS_ALLOC_FAILED|DefaultCPUAllocator: can't allocate memory"
)


def is_out_of_memory(error: BaseException) -> bool:
    cause = root_cause(error)
    return isinstance(cause, torch.OutOfMemoryError | MemoryError) or bool(_FAILED_ALLOCATION.search(str(cause)))


def root_cause(error: BaseException) -> BaseException:
    """Triton wraps the cause once for each enclosing function."""
    while error.__cause__:
        error = error.__cause__
    return error


def own_words(error: BaseException) -> str:
    """Less the lines of general advice that torch adds to every CUDA error."""
    text = str(error).strip()
    return text.partition("\n")[0] if text.startswith("CUDA error") else text


def finish_work(device: torch.device) -> None:
    """Raises the error of any kernel that has failed. One that has poisoned the context is raised every time."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_poisoned(device: torch.device) -> bool:
    try:
        finish_work(device)
    except RuntimeError:
        return True
    return False
