"""One ModelStreamInfer call, which carries any number of requests at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from smidgen.errors import NotReady
from smidgen.proto.messages import parse, pb
from smidgen.server.dataplane import DataPlane
from smidgen.server.predictor import Headers
from smidgen.server.protocols.v2.answers import responses
from smidgen.server.protocols.v2.grpc_tensors import fill, read_call, serialize
from smidgen.server.status import TooSlow, status_of
from smidgen.server.tensors.values import OutputTensors
from smidgen.server.transport import limits, request_ids
from smidgen.server.transport.access import Access
from smidgen.server.transport.drain import SHUTTING_DOWN
from smidgen.server.transport.grpc_gate import enter_tenant
from smidgen.server.transport.settings import MAX_ID_LENGTH


class _Gone(Exception):
    """The stream can no longer be written to."""


class InferStream:
    def __init__(self, dataplane: DataPlane, access: Access, context: Any, headers: Headers) -> None:
        self._dataplane = dataplane
        self._access = access
        self._context = context
        self._headers = headers
        self._write_lock = asyncio.Lock()
        self._too_slow = False
        # A request that has ended or was refused has no place in the queue, so these need a bound of their own.
        self._unsent_endings = 0
        self._ending_sent = asyncio.Event()

    async def serve(self, requests: AsyncIterator[bytes]) -> None:
        """Each request has its own task. When the client goes, gRPC cancels this one, and with it all of those."""
        drain = self._dataplane.drain
        try:
            async with asyncio.TaskGroup() as tasks, drain.until_over() as reading:
                async for serialized in requests:
                    with drain.call():
                        await self._dataplane.intake.wait_for_turn(len(serialized))
                        drain.hand_over(tasks.create_task(self._serve_one(serialized)))
                    while self._unsent_endings >= limits.MAX_UNSENT_ENDINGS:
                        self._ending_sent.clear()
                        await self._ending_sent.wait()
        except* _Gone:
            pass
        if self._too_slow:
            raise TooSlow(f"the responses were not read for {limits.CALLER_SECONDS} s")
        if reading.expired():
            raise NotReady(SHUTTING_DOWN)

    async def _serve_one(self, serialized: bytes) -> None:
        message = pb.ModelInferRequest()
        version = ""
        outputs = OutputTensors()
        cause = ""
        with self._dataplane.intake.share() as share:
            try:
                message = parse(pb.ModelInferRequest, serialized)
                request_ids.name_request(message.id)
                enter_tenant(self._access, self._headers)
                share.grow_to(len(serialized))  # only now, since a refusal must have the request's id
                version, outputs = await self._send_all_but_last(message)
            except _Gone:
                raise
            except Exception as error:
                status = status_of(error)
                message.id = message.id[:MAX_ID_LENGTH]
                message.model_name = message.model_name[:MAX_ID_LENGTH]
                # tritonclient passes on nothing but this text, so it names the request.
                named = f"[request id: {message.id}] " if message.id else ""
                cause = f"{named}{status.grpc.name}: {status.message}"
        ending = await _response(message, version, outputs, final=True, error=cause)
        del message, serialized  # they may be large, and no longer count against the limit
        self._unsent_endings += 1
        await self._write(ending)
        self._unsent_endings -= 1
        self._ending_sent.set()

    async def _send_all_but_last(self, message: Any) -> tuple[str, OutputTensors]:
        """Returns the model's version, and the last response."""
        async with self._dataplane.receiving(message.model_name, message.model_version) as target:
            call = read_call(message, target)
        version = target.version
        last: OutputTensors = {}  # held until the answer has ended, since predict may go on after it
        async with aclosing(responses(self._dataplane, target.predictor, call, dict(self._headers))) as parts:
            async for outputs, is_finished in parts:
                if last:
                    await self._write(await _response(message, version, last))
                last = outputs if is_finished and not call.wants_empty_final else {}
                if not last:
                    await self._write(await _response(message, version, outputs))
        return version, last

    async def _write(self, response: bytes) -> None:
        async with self._write_lock:  # gRPC allows one write at a time; meanwhile the engine joins the waiting tokens
            try:
                async with asyncio.timeout(limits.CALLER_SECONDS):
                    await self._context.write(response)
            except Exception as error:
                self._too_slow |= isinstance(error, TimeoutError)
                raise _Gone from None


async def _response(request: Any, version: str, outputs: OutputTensors, final: bool = False, error: str = "") -> bytes:
    response = pb.ModelStreamInferResponse(error_message=error)
    await fill(response.infer_response, request, version, outputs)
    response.infer_response.parameters["triton_final_response"].bool_param = final
    return await serialize(response)
