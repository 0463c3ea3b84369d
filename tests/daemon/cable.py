"""A network cable between two interfaces of the test cluster, which records what it carries and may alter it.

    cable.py INTERFACE INTERFACE CAPTURE FAULT

It runs until its input ends. Checksums need no repair: between veth devices the kernel has left them for later.
"""

import select
import socket
import sys

SOL_PACKET, PACKET_VNET_HDR, SO_RCVBUFFORCE, ETH_P_ALL = 263, 15, 33, 3
IP = 10 + 14  # where IP's header starts: after the kernel's own, and Ethernet's
SIZE = 777  # of the messages that a fault strikes
RECORD = 5 + 24 + SIZE + 17  # TLS's header, the frame's, the message, and TLS's type and tag
RECORD_HEADER = b"\x17\x03\x03" + (RECORD - 5).to_bytes(2, "big")


def plug(interface):
    end = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    end.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    end.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
    end.bind((interface, ETH_P_ALL))
    return end


def cut(packet, end):
    """End the TCP stream there, as if its sender had closed it."""
    del packet[end:]
    packet[IP + 2 : IP + 4], packet[IP + 10 : IP + 12] = (end - IP).to_bytes(2, "big"), bytes(2)
    packet[IP + 10 : IP + 12] = (-int.from_bytes(packet[IP : IP + 20], "big") % 0xFFFF).to_bytes(2, "big")
    packet[IP + 20 + 13] |= 1  # FIN


def alter(packet, side, fault, first_records):
    """Only what goes to the second interface is altered, and never the first record of the size."""
    if fault == "tree" and side == 0 and b"\x07MESSAGE" in packet and len(packet) > SIZE and b"armed" in first_records:
        packet[-1] ^= 1
    if fault == "hello" and side == 0 and (start := packet.find(b"\x16\x03\x01")) >= 0 and b"\x00\x2a\0\0" in packet:
        packet[start + 3] ^= 0x20  # the length of a ClientHello that announces early data
    if (start := packet.find(RECORD_HEADER)) < 0 or start + RECORD > len(packet):
        return
    record = bytes(packet[start : start + RECORD])
    if first_records.setdefault(side, record) == record or side == 1:
        return
    first_records[b"armed"] = True
    if fault == "body":
        packet[start + 100] ^= 1
    elif fault == "length":
        packet[start + 3] ^= 0x20
    elif fault == "cut":
        cut(packet, start + 100)
    elif fault in ("replay", "reflect"):
        packet[start : start + RECORD] = first_records[fault == "reflect"]


def main(first, second, capture, fault):
    ends, first_records = [plug(first), plug(second)], {}
    print("plugged", flush=True)
    with open(capture, "wb") as file:
        while sys.stdin not in (ready := select.select([sys.stdin, *ends], [], [])[0]):
            for end in ready:
                data, (_, _, kind, _, _) = end.recvfrom(1 << 18)
                if kind != socket.PACKET_OUTGOING:
                    side, packet = ends.index(end), bytearray(data)
                    file.write(packet)
                    alter(packet, side, fault, first_records)
                    ends[1 - side].send(packet)


if __name__ == "__main__":
    main(*sys.argv[1:])
