"""A simulation that other jobs can attach to while it runs. See live_analysis.py.

python -m pyrte -n 4 examples/live_simulation.py [SECONDS]
"""

import queue
import sys
import threading
import time

import numpy as np

from pyrte import MPI

comm = MPI.COMM_WORLD
arrivals = queue.SimpleQueue()


def welcome_visitors(port):
    """Accept blocks, so it has a thread of its own. It fails when the port is closed."""
    door = MPI.COMM_SELF.Dup()
    try:
        while True:
            arrivals.put(door.Accept(port))
    except MPI.Exception:
        pass


def serve(visitor, snapshot):
    """Returns whether the visitor stays."""
    try:
        if visitor.recv() == "snapshot":
            visitor.send(snapshot, 0)
            return True
    except MPI.Exception:  # its job died, and ours goes on
        pass
    visitor.Disconnect()
    return False


if comm.rank == 0:
    port = MPI.Open_port()
    MPI.Publish_name("random-walk", port)
    threading.Thread(target=welcome_visitors, args=(port,)).start()

walkers, random, visitors, step = np.zeros(100_000), np.random.default_rng(comm.rank), [], 0
end = time.monotonic() + float(sys.argv[1] if len(sys.argv) > 1 else 60)
while comm.bcast(time.monotonic() < end):
    walkers += random.normal(size=len(walkers))
    step += 1
    while not arrivals.empty():
        visitors.append(arrivals.get())
    if comm.bcast(bool(visitors)):
        everyone = comm.gather(walkers)
        visitors = [visitor for visitor in visitors if serve(visitor, (step, np.concatenate(everyone)))]

if comm.rank == 0:
    MPI.Close_port(port)
