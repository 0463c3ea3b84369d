"""Two nodes of the test cluster, with or without a delay between them. As slurm/cluster.sh, it needs root."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CLUSTER = Path(__file__).resolve().parents[1] / "slurm" / "cluster.sh"
DELAY_LINE = [sys.executable, Path(__file__).with_name("delay_line.py"), "100e-6", "br0", "br1"]
# The second node moves to a bridge of its own.
REWIRE = """
echo 1 > /proc/sys/net/ipv4/conf/br0/arp_notify
ip link set br0 address 02:00:00:00:00:01  # it has borrowed a port's, which may be the one that leaves
ip link add br1 type bridge
ip link set v2 master br1
ip link set br1 up
"""
UNTIL_FORWARDING = 'until [ "$(bridge link | grep -c "state forwarding")" = 4 ]; do sleep 0.1; done'


@contextlib.contextmanager
def cluster(delayed):
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(STATE=f"{folder}/cluster", NODES="2")
        subprocess.run([CLUSTER, "up"], check=True)
        try:
            if delayed:
                subprocess.run([CLUSTER, "run", "sh", "-ec", REWIRE], check=True)
                subprocess.run([CLUSTER, "run", *DELAY_LINE], check=True)  # it ends with the cluster
                subprocess.run([CLUSTER, "run", "timeout", "30", "sh", "-c", UNTIL_FORWARDING], check=True)
            yield
        finally:
            subprocess.run([CLUSTER, "down"], check=True)


def allocation(nodes, ranks):
    """The words before a launcher that is to find its nodes in Slurm."""
    return [CLUSTER, "run", "salloc", "--quiet", "--immediate=20", f"--nodes={nodes}", f"--ntasks={ranks}"]
