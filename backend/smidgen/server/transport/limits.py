"""What one caller may cost the others. docs/reference/protocol.md states each number."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from smidgen.errors import Overloaded
from smidgen.server.status import TooLarge

MAX_REQUEST_BYTES = 16 * 2**20
MAX_HEAD_BYTES = 64 * 2**10  # of an HTTP request's line and headers
SMALL_REQUEST_BYTES = 64 * 2**10  # up to this, only the queue bounds their number, so large ones cannot crowd them out
LARGE_REQUESTS_BYTES = 256 * 2**20  # all the others together, from their first byte to the end of their answer
PROMPT_LOGPROBS = 2**23  # of all open calls together. Unlike those of answers, they are certain and come at once
CALLER_SECONDS = 60  # to send a request, or to make room for the next part of an answer
MAX_UNSENT_ENDINGS = 256  # last responses that wait for the reader of a gRPC stream; then no more of it is read

_STARTS_PER_ROUND = 16  # of the event loop, so that probes and open streams get their turn during a burst
_PAUSE_SECONDS_PER_BYTE = 0.004 / 2**20  # about what parsing takes


def check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise TooLarge(f"the body is larger than {MAX_REQUEST_BYTES} bytes")


class Intake:
    """Bounds the memory that large requests hold, and the share of the event loop that new requests take."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self._prompt_logprobs = 0
        self._turn = asyncio.Lock()
        self._starts = asyncio.Semaphore(_STARTS_PER_ROUND)

    @contextlib.contextmanager
    def share(self) -> Iterator["Share"]:
        share = Share(self)
        try:
            yield share
        finally:
            self.held_bytes -= share.size

    def prompt_logprobs_holder(self) -> Callable[[int], None]:
        """For the current task's call. What it holds is free when that task has written the answer, and ends."""
        call = asyncio.current_task()
        assert call is not None

        def release(count: int) -> None:
            self._prompt_logprobs -= count

        def hold(count: int) -> None:
            if self._prompt_logprobs + count > PROMPT_LOGPROBS:
                raise Overloaded(
                    f"other calls fill the room for {PROMPT_LOGPROBS} log-probabilities of prompts; try again later"
                )
            self._prompt_logprobs += count
            call.add_done_callback(lambda _: release(count))

        return hold

    async def wait_for_turn(self, size: int) -> None:
        """A parser holds the interpreter's lock, even on a thread. So between two large requests, others get time."""
        await self._starts.acquire()
        asyncio.get_running_loop().call_soon(self._starts.release)
        if size > SMALL_REQUEST_BYTES:
            async with self._turn:
                await asyncio.sleep(size * _PAUSE_SECONDS_PER_BYTE)


class Share:
    """One request's part of that memory."""

    def __init__(self, whole: Intake) -> None:
        self._whole = whole
        self.size = 0

    def grow_to(self, size: int) -> None:
        check_size(size)
        if size <= SMALL_REQUEST_BYTES:
            return
        if self._whole.held_bytes + size - self.size > LARGE_REQUESTS_BYTES:
            raise Overloaded(f"other large requests fill the {LARGE_REQUESTS_BYTES} bytes for them; try again later")
        self._whole.held_bytes += size - self.size
        self.size = size
