"""Two nodes of the test cluster, with or without a delay between them. As slurm/cluster.sh, it needs root."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

CLUSTER = Path(__file__).resolve().parents[1] / "slurm" / "cluster.sh"
DELAY_MS = 0.1
# The second node leaves the bridge, and joins it again through two taps with Debian's vde-wirefilter between them.
REWIRE = """
echo 1 > /proc/sys/net/ipv4/conf/br0/arp_notify
ip link set br0 address 02:00:00:00:00:01  # it has borrowed a port's, which may be the one that leaves
ip link add br1 type bridge
for side in 0 1; do ip tuntap add tap$side mode tap; ip link set tap$side master br$side up; done
ip link set v2 master br1
ip link set br1 up
"""
# The ranks spin on all CPUs, so the wire gets a real-time priority. It ends with the cluster.
WIRE = f"chrt -f 1 dpipe vde_plug tap://tap0 = wirefilter -d {DELAY_MS} = vde_plug tap://tap1 > /dev/null 2>&1 &"
UNTIL_FORWARDING = 'until [ "$(bridge link | grep -c "state forwarding")" = 4 ]; do sleep 0.1; done'


@contextlib.contextmanager
def cluster(delayed):
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(STATE=f"{folder}/cluster", NODES="2")
        subprocess.run([CLUSTER, "up"], check=True)
        try:
            if delayed:
                subprocess.run([CLUSTER, "run", "sh", "-ec", REWIRE + WIRE], check=True)
                subprocess.run([CLUSTER, "run", "timeout", "30", "sh", "-c", UNTIL_FORWARDING], check=True)
            yield
        finally:
            subprocess.run([CLUSTER, "down"], check=True)


def allocation(nodes, ranks):
    """The words before a launcher that is to find its nodes in Slurm."""
    return [CLUSTER, "run", "salloc", "--quiet", "--immediate=20", f"--nodes={nodes}", f"--ntasks={ranks}"]
