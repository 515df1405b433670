"""Fair scheduling: whose prompt is computed next, and who gives up a row or pages.

Tenants take turns, and priorities count only within one, where `calls.py` has the order. Running streams need no turn:
each gets its token in every step.
"""

import itertools
from collections import OrderedDict
from collections.abc import Collection, Reversible
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple

from smidgen.scheduler.adapter_slots import SlotPool
from smidgen.scheduler.calls import Call, Line, choose
from smidgen.scheduler.sequence import NO_ROW, Sequence

_LONGEST_ANSWER = 256  # that counts in a request's size; beyond it, max_tokens is a limit more often than a forecast

# A tenant's lines. Where the later ones cannot move, the earlier ones still can.
_PREFILLING, _BARE, _WITH_ADAPTER = range(3)


class Shortage(Enum):
    """What a waiting request was refused for."""

    ROWS = auto()
    PAGES = auto()


class _Tenant:
    def __init__(self) -> None:
        self.calls: dict[tuple[int | None, int], Call] = {}
        self.lines = (Line(), Line(), Line())
        self.running: dict[Sequence, Call] = {}  # in the order of their admission
        self.wide_calls: dict[Call, None] = {}  # those with several rows
        self.turn = 0  # the tokens that it has had of its turn

    def holds(self, shortage: Shortage) -> int:
        return len(self.running) if shortage is Shortage.ROWS else sum(map(attrgetter("capacity"), self.running))


class _Owner(NamedTuple):
    tenant: _Tenant
    call: Call
    size: int  # the request's part of the call's


class Turn(NamedTuple):
    sequence: Sequence
    passed: list[Call]  # those that it goes ahead of


class FairPolicy:
    def __init__(self, turn_tokens: int, slots: SlotPool) -> None:
        self.shortage: Shortage | None = None  # in the last step
        self._turn_tokens = turn_tokens
        self._slots = slots
        self._tenants: dict[str, _Tenant] = {}
        self._rotation: OrderedDict[_Tenant, None] = OrderedDict()  # those with a request in line, by turn
        self._owners: dict[Sequence, _Owner] = {}
        self._lines: dict[Sequence, Line] = {}
        self._wants_slot: Turn | None = None  # it came when no adapter slot was free, and is kept until one is
        self._arrivals = itertools.count()

    def add(self, sequence: Sequence, cached_tokens: int) -> None:
        request = sequence.request
        if request.tenant not in self._tenants:
            self._tenants[request.tenant] = _Tenant()
        tenant = self._tenants[request.tenant]
        key = _call_key(sequence)
        if key not in tenant.calls:
            tenant.calls[key] = Call(request.sampling.priority, next(self._arrivals))
        call = tenant.calls[key]
        size = len(sequence.tokens) - cached_tokens + _answer_size(sequence)
        call.resize(size, tenant.lines)
        self._owners[sequence] = _Owner(tenant, call, size)
        self.line_up(sequence, last=True)

    def remove(self, sequence: Sequence) -> None:
        """It is over, and has been released if it ran."""
        self.leave_line(sequence)
        tenant, call, size = self._owners.pop(sequence)
        call.resize(-size, tenant.lines)
        if not call.size:
            del tenant.calls[_call_key(sequence)]
        if not tenant.calls:
            del self._tenants[sequence.request.tenant]

    def line_up(self, sequence: Sequence, *, last: bool = False) -> None:
        """For a row or, if it has one, for more of its prompt. `last` is among its call's requests."""
        tenant, call, _ = self._owners[sequence]
        waiting = _WITH_ADAPTER if sequence.request.adapter else _BARE
        line = self._lines[sequence] = tenant.lines[waiting if sequence.row == NO_ROW else _PREFILLING]
        line.add(call, sequence, last=last)
        self._rotation.setdefault(tenant)

    def leave_line(self, sequence: Sequence) -> None:
        if line := self._lines.pop(sequence, None):
            line.remove(self._owners[sequence].call, sequence)
        if self._wants_slot and self._wants_slot.sequence is sequence:
            self._wants_slot = None

    def admit(self, sequence: Sequence) -> None:
        tenant, call, _ = self._owners[sequence]
        tenant.running[sequence] = call
        call.running[sequence] = None
        if len(call.running) > 1:
            tenant.wide_calls[call] = None
            call.passed = 0  # or it could be overdue, and take back each row that it has to give up

    def release(self, sequence: Sequence) -> None:
        self.leave_line(sequence)
        tenant, call, _ = self._owners[sequence]
        del tenant.running[sequence]
        del call.running[sequence]
        if len(call.running) == 1:
            del tenant.wide_calls[call]

    @property
    def has_line(self) -> bool:
        return bool(self._lines)

    def next_turn(self, *, may_admit: bool) -> Turn | None:
        """A running prefill or, with `may_admit`, a waiting request whose adapter has a slot."""
        if not self._lines:
            return None
        if not may_admit:
            return self._next_among(_PREFILLING, None)
        if self._wants_slot is None:
            turn = self._next_among(_WITH_ADAPTER, self.shortage)
            if turn is None or self._has_slot(turn.sequence):
                return turn
            self._wants_slot = turn
        if self._has_slot(self._wants_slot.sequence):
            return self._wants_slot
        return self._next_among(_BARE, self.shortage)  # other adapters' requests could keep the slots for ever

    def charge(self, turn: Turn, tokens: int, *, is_admission: bool) -> None:
        """For that many tokens of a prompt."""
        tenant, call, _ = self._owners[turn.sequence]
        if is_admission:
            tokens += _answer_size(turn.sequence)
        call.note_served(tokens)
        for other in turn.passed:
            other.note_passed(call, tokens)
        tenant.turn += tokens
        if tenant.turn >= self._turn_tokens:
            tenant.turn %= self._turn_tokens
            self._rotation.move_to_end(tenant)

    def end_step(self, shortage: Shortage | None) -> None:
        self.shortage = shortage
        for tenant in list(self._rotation):
            if not any(line.requests for line in tenant.lines):
                del self._rotation[tenant]

    def victim(self) -> Sequence:
        """Who is preempted when a running request lacks a page: one of the tenant that holds the most."""
        tenants = [tenant for tenant in self._tenants.values() if tenant.running]
        if len(tenants) > 1:
            tenants.sort(key=lambda tenant: -tenant.holds(Shortage.PAGES))
        for tenant in tenants:
            if victim := _worst(tenant.running, tenant):
                return victim
        # All are spared. The oldest is never taken, so it gets on.
        running = [sequence for tenant in tenants for sequence in tenant.running]
        return max(running, key=lambda sequence: (self._owners[sequence].call.arrival, sequence.request.request_id))

    def may_displace(self) -> bool:
        """False for one tenant's single requests, however many wait, so that their steps cost nothing more."""
        if not self.shortage:
            return False
        return len(self._tenants) > 1 or any(tenant.wide_calls for tenant in self._tenants.values())

    def displaced_by(self, sequence: Sequence) -> Sequence | None:
        """Who should give way to a request that was refused. Each call and each tenant keeps its last row."""
        tenant, call, _ = self._owners[sequence]
        return self._of_richer_tenant(sequence, tenant) or _of_wider_call(call, tenant)

    def _of_richer_tenant(self, sequence: Sequence, tenant: _Tenant) -> Sequence | None:
        """One whose tenant would then still hold as much as this one, so that the two do not go back and forth."""
        shortage = self.shortage
        others = [other for other in self._tenants.values() if other is not tenant and len(other.running) > 1]
        if not (shortage and others):
            return None
        richest = max(others, key=lambda other: other.holds(shortage))
        lead = richest.holds(shortage) - tenant.holds(shortage)
        wanted = 1 if shortage is Shortage.ROWS else len(sequence.tokens)
        victim = _worst(richest.running, richest) if lead > wanted else None
        if victim and shortage is Shortage.PAGES and lead < wanted + victim.capacity:
            return None
        return victim

    def _next_among(self, last_line: int, shortage: Shortage | None) -> Turn | None:
        """In a shortage, the tenant that holds the least goes first, whoever's turn it is."""
        tenants: Collection[_Tenant] = self._rotation
        if shortage and len(tenants) > 1:
            tenants = sorted(tenants, key=lambda tenant: tenant.holds(shortage))
        for tenant in tenants:
            if lines := [line for line in tenant.lines[: last_line + 1] if line.requests]:
                *passed, call = choose([call for line in lines for call in line.contenders()])
                return Turn(next(line.requests[call][0] for line in lines if call in line.requests), passed)
        return None

    def _has_slot(self, sequence: Sequence) -> bool:
        adapter = sequence.request.adapter
        return adapter is None or self._slots.has_room_for(adapter)


def _call_key(sequence: Sequence) -> tuple[int | None, int]:
    """A hook may give a call's requests different priorities, and they are then several calls."""
    request = sequence.request
    return (None, request.request_id) if request.call_id is None else (request.call_id, request.sampling.priority)


def _answer_size(sequence: Sequence) -> int:
    return min(sequence.request.max_tokens, _LONGEST_ANSWER)


def _of_wider_call(call: Call, tenant: _Tenant) -> Sequence | None:
    """Only a call that this one may pass gives way, so calls of one size never preempt each other."""
    wider = [
        other for other in tenant.wide_calls if call.may_pass(other) and len(other.running) > len(call.running) + 1
    ]
    if not wider:
        return None
    return _worst(max(wider, key=lambda other: (other.priority, len(other.running))).running, tenant)


def _worst(sequences: Reversible[Sequence], tenant: _Tenant) -> Sequence | None:
    """Of the worst priority, then of the call with the most rows, then the one admitted last."""
    worst = None
    worst_key = None
    for sequence in reversed(sequences):
        call = tenant.running[sequence]
        key = (call.priority, len(call.running))
        if (worst_key is None or key > worst_key) and not sequence.is_spared:
            worst = sequence
            worst_key = key
    return worst
