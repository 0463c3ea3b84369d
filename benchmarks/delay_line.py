"""Joins two bridges through taps, and delays each frame:  delay_line.py SECONDS BRIDGE BRIDGE

It returns once the line is up, and runs on in a child. The kernel's netem is often missing.
"""

import collections
import fcntl
import os
import select
import struct
import subprocess
import sys
import time

TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x2, 0x1000


def tap_on(bridge):
    fd = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(fd, TUNSETIFF, struct.pack("16sH22x", f"tap-{bridge}".encode(), IFF_TAP | IFF_NO_PI))
    subprocess.run(["ip", "link", "set", f"tap-{bridge}", "master", bridge, "up"], check=True)
    return fd


def forward(delay, first, second):
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))  # the ranks spin on all CPUs
    on_the_way = collections.deque()
    while True:
        timeout = max(on_the_way[0][0] - time.monotonic(), 0) if on_the_way else None
        for fd in select.select([first, second], [], [], timeout)[0]:
            on_the_way.append((time.monotonic() + delay, second if fd == first else first, os.read(fd, 1 << 16)))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            os.write(*on_the_way.popleft()[1:])


taps = [tap_on(bridge) for bridge in sys.argv[2:]]
if not os.fork():
    forward(float(sys.argv[1]), *taps)
