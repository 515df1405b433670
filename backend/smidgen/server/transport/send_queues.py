"""What the kernel has yet to deliver. That is lost with the container, or if the peer writes to a closed socket."""

import asyncio
import contextlib
import fcntl
import socket
import termios
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import psutil

_TICK_SECONDS = 0.1


class Connection(Protocol):
    def has_unsent_bytes(self) -> bool: ...


@dataclass(frozen=True)
class GrpcConnection:
    descriptor: int
    family: socket.AddressFamily

    def has_unsent_bytes(self) -> bool:
        return has_queued_bytes(self.descriptor)

    def cut(self) -> None:
        with contextlib.suppress(OSError), socket.fromfd(self.descriptor, self.family, socket.SOCK_STREAM) as copy:
            copy.shutdown(socket.SHUT_RDWR)


def grpc_connections(port: int | None) -> list[GrpcConnection]:
    """gRPC does not show its sockets, so they are found among the process's."""
    sockets = psutil.Process().connections("tcp")  # KServe pins psutil below 6, where it became net_connections
    return [GrpcConnection(each.fd, each.family) for each in sockets if each.raddr and each.laddr.port == port]


def has_queued_bytes(descriptor: int) -> bool:
    try:
        return any(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))
    except (OSError, ValueError):  # it has just closed, or the system does not say
        return False


async def wait_for_delivery(connections: Sequence[Connection], seconds_left: Callable[[], float]) -> None:
    """Until each has been empty once. With probes and refusals still going out, they may never all be at once."""
    while (connections := [each for each in connections if each.has_unsent_bytes()]) and seconds_left():
        await asyncio.sleep(_TICK_SECONDS)
