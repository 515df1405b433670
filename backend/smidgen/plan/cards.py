"""The GPUs that can be planned for by name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    memory: int  # what CUDA reports, which is less than the data sheet's and varies a little with the driver
    capability: int  # 86 for sm_86
    processors: int

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90


CARDS = {
    name: Card(name, int(gib * 2**30), capability, processors)
    for name, gib, capability, processors in (
        ("t4", 14.5, 75, 40),
        ("a10", 22.0, 86, 72),
        ("a10g", 22.0, 86, 80),
        ("l4", 22.0, 89, 58),
        ("rtx3090", 23.5, 86, 82),
        ("rtx4090", 23.5, 89, 128),
        ("a100-40gb", 39.3, 80, 108),
        ("l40s", 44.3, 89, 142),
        ("a100", 79.1, 80, 108),
        ("h100", 79.1, 90, 132),
        ("h200", 139.0, 90, 132),
    )
}
