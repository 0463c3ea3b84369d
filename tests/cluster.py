"""The throwaway Slurm cluster, as the tests use it."""

import os
import subprocess
from contextlib import contextmanager

from harness import PYRTE, ROOT, require_programs, require_root

SCRIPT = ROOT / "slurm" / "cluster.sh"
PLUGIN = ROOT / "slurm" / "task_prolog.sh"
NODES = ["n1", "n2", "n3", "n4"]


class Cluster:
    def __init__(self, state, **settings):
        self.state = state
        self.environment = {"STATE": str(state), **settings}

    def control(self, *words, check=True):
        done = subprocess.run(
            [SCRIPT, *map(str, words)], env=os.environ | self.environment, capture_output=True, text=True, timeout=90
        )
        assert not check or done.returncode == 0, done.stderr
        return done.stdout

    def shell(self, host, commands, check=True):
        return self.control("on", host, "sh", "-ec", commands, check=check)

    def namespace_of(self, host):
        return (self.state / host / "init.pid").read_text().split()[0]

    def start(self, lab, *command, host="login", env=(), **options):
        return lab.start(SCRIPT, "on", host, *command, env=self.environment | dict(env), **options)

    def srun(self, lab, flags, *words, **options):
        """`srun FLAGS python -m pyrte WORDS`"""
        # Slurm 24.11 never grants the allocation that srun itself asks for under -m arbitrary.
        allocation = ["salloc", "-Q", "-N4", "--exclusive"] * ("arbitrary" in flags)
        return self.start(lab, *allocation, "srun", *flags.split(), *PYRTE, *words, **options)


@contextmanager
def running(folder, **settings):
    require_root()
    require_programs("slurmd", "slurmctld", "munged", "ip", "unshare")
    cluster = Cluster(folder / "state", **settings)
    cluster.control("up")
    try:
        yield cluster
    finally:
        cluster.control("down")
