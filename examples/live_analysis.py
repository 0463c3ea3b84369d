"""Attach to live_simulation.py from another shell or Slurm step, read three snapshots, and leave.

python -m pyrte -n 1 examples/live_analysis.py
"""

import pyrte
from pyrte import MPI

simulation = MPI.COMM_SELF.Connect(pyrte.lookup("random-walk", timeout=30))
for _ in range(3):
    step, walkers = simulation.sendrecv("snapshot", 0)
    path = pyrte.connections(simulation)[0]
    print(
        f"step {step}: {len(walkers)} walkers with variance {walkers.var():.1f},",
        f"from {path.hostname} over {path.transport}",
    )
simulation.send("goodbye", 0)
simulation.Disconnect()
