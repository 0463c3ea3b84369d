"""Whose process is at the other end of a TCP connection within this node."""

from __future__ import annotations

import _socket
import os
import struct

NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, TCP_ESTABLISHED = 4, 20, 1, 1
HEADER = struct.Struct("=IHHII")  # nlmsghdr
UID_OFFSET = 64  # in inet_diag_msg


def user_at_other_end(fd: int) -> int | None:
    """None if that end is not on this node, or has been closed."""
    link = _socket.socket(fileno=os.dup(fd))
    kernel = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_DGRAM, NETLINK_SOCK_DIAG)
    try:
        ends = link.getpeername(), link.getsockname()
        request = struct.pack("=BBxxI", link.family, _socket.IPPROTO_TCP, 1 << TCP_ESTABLISHED)
        request += struct.pack("!HH16s16s", *(end[1] for end in ends), *(_packed(link, end[0]) for end in ends))
        request += struct.pack("=Iq", 0, -1)  # any interface, and no cookie
        kernel.send(HEADER.pack(HEADER.size + len(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0) + request)
        answer = kernel.recv(4096)
    finally:
        link.close()
        kernel.close()
    if HEADER.unpack_from(answer)[1] != SOCK_DIAG_BY_FAMILY or answer[HEADER.size + 1] != TCP_ESTABLISHED:
        return None
    return int(struct.unpack_from("=I", answer, HEADER.size + UID_OFFSET)[0])


def _packed(link: _socket.socket, address: str) -> bytes:
    return _socket.inet_pton(link.family, address)


def can_be_asked() -> bool:
    """Not every kernel has the module that answers."""
    listener, client = _socket.socket(), _socket.socket()
    try:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        client.connect(listener.getsockname())
        fd = listener._accept()[0]  # type: ignore[attr-defined]
        try:
            return user_at_other_end(fd) == os.geteuid()
        finally:
            os.close(fd)
    except OSError:
        return False
    finally:
        listener.close()
        client.close()
