"""Real faults in real workers. Each worker wraps the functions that a file names, before it starts."""

import ctypes
import importlib
import json
import os
import time
from pathlib import Path

import psutil

SITECUSTOMIZE = """
import sys
if "smidgen.worker" in sys.orig_argv:
    from support.faults import install
    install({folder!r})
"""


class Faults:
    def __init__(self, folder):
        self.folder = folder
        (folder / "sitecustomize.py").write_text(SITECUSTOMIZE.format(folder=str(folder)))
        paths = [folder, Path(__file__).parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
        self.env = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "SMIDGEN_CACHE_DIR": str(folder / "cache")}
        self.plant({})

    def plant(self, faults, armed=True):
        """For the workers that start from now on. `faults` maps "module:function" to the name of a fault below."""
        (self.folder / "faults.json").write_text(json.dumps(faults))
        self.arm(armed)

    def arm(self, armed=True):
        (self.folder / "armed").touch() if armed else (self.folder / "armed").unlink(missing_ok=True)

    @property
    def is_hanging(self):
        return any(psutil.pid_exists(int(path.suffix[1:])) for path in self.folder.glob("hanging.*"))


def install(folder):
    folder = Path(folder)
    for target, fault in json.loads((folder / "faults.json").read_text()).items():
        module, _, path = target.partition(":")
        *owners, name = path.split(".")
        owner = importlib.import_module(module)
        for each in owners:
            owner = getattr(owner, each)
        setattr(owner, name, _faulty(getattr(owner, name), globals()[fault], folder))


def _faulty(function, fault, folder):
    def run(*arguments, **options):
        result = function(*arguments, **options)
        if (folder / "armed").exists():
            fault(result, folder)
        return result

    return run


def raises(result, folder):
    raise RuntimeError("out of resource: shared memory, Required: 131072, Hardware limit: 101376")


def is_wrong(result, folder):
    result[-1] *= 1.1


def hangs(result, folder):
    (folder / f"hanging.{os.getpid()}").touch()
    time.sleep(3600)


def hangs_with_the_gil(result, folder):
    (folder / f"hanging.{os.getpid()}").touch()
    ctypes.PyDLL(None).sleep(3600)


def aborts(result, folder):
    os.write(2, b"LLVM ERROR: Cannot select: intrinsic %llvm.nvvm.shfl\n")
    os.abort()


def exhausts_the_host(result, folder):
    import torch

    torch.empty(2**48, dtype=torch.uint8)


def writes_out_of_bounds(result, folder):
    from support.gpu_faults import write_far_away

    write_far_away()


def spins_on_the_gpu(result, folder):
    import torch

    torch.cuda._sleep(2**50)
    (folder / f"hanging.{os.getpid()}").touch()


def fills_the_gpu(result, folder):
    import torch

    held = []
    while True:
        held.append(torch.empty(2**30, dtype=torch.uint8, device="cuda"))
