"""What the kernel has yet to deliver. That is lost with the container, or if the peer writes to a closed socket."""

import fcntl
import termios

import psutil


def has_queued_bytes(descriptor: int) -> bool:
    try:
        return any(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))
    except (OSError, ValueError):  # it has just closed, or the system does not say
        return False


def port_has_queued_bytes(port: int) -> bool:
    """For gRPC, which does not show its sockets."""
    sockets = psutil.Process().connections("tcp")  # KServe pins psutil below 6, where it became net_connections
    return any(has_queued_bytes(each.fd) for each in sockets if each.raddr and each.laddr.port == port)
