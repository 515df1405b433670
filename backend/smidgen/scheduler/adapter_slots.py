"""Which adapter each of the device's slots holds. A slot is pinned while a running request uses it."""

from collections import Counter, OrderedDict

from smidgen.messages import AdapterUse
from smidgen.step import Step


class SlotPool:
    def __init__(self, count: int) -> None:
        self._keys: list[str | None] = [None] * count
        self._holders = Counter[int]()
        self._idle = OrderedDict.fromkeys(range(count))  # the longest unused first

    @property
    def in_use(self) -> int:
        return len(self._keys) - len(self._idle)

    def has_room_for(self, adapter: AdapterUse) -> bool:
        return bool(self._idle) or adapter.key in self._keys

    def take(self, adapter: AdapterUse, step: Step) -> int:
        if adapter.key in self._keys:
            slot = self._keys.index(adapter.key)
        else:
            slot = next(iter(self._idle))
            self._keys[slot] = adapter.key
            step.installed_adapters.append((slot, adapter.adapter_id))
        self._idle.pop(slot, None)
        self._holders[slot] += 1
        return slot

    def release(self, slot: int) -> None:
        self._holders[slot] -= 1
        if not self._holders[slot]:
            self._idle[slot] = None
