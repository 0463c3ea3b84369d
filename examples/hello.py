"""Each rank says where it is, and how near its neighbour is:  python -m pyrte -n 4 examples/hello.py"""

import pyrte
from pyrte import MPI

comm = MPI.COMM_WORLD
me, neighbour = pyrte.peer(comm.rank), pyrte.peer((comm.rank + 1) % comm.size)
nearest = max(level for level in pyrte.Locality if level in neighbour.locality)
print(f"rank {comm.rank} of {comm.size} on {me.hostname}, CPUs {me.cpuset}; the next rank shares my {nearest.name}")

total = comm.allreduce(comm.rank)
if comm.rank == 0:
    print(f"the ranks add up to {total}")
