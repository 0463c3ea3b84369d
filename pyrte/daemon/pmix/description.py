"""A job as PMIx describes it: its nodes, and each rank's place."""

from __future__ import annotations

from pyrte.daemon.pmix.binding import ARRAY, BOOL, RANK, STRING, UINT16, UINT32, Entry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.wire.records import PmixJob


def describe(job: PmixJob, namespace: str, folder: str) -> list[Entry]:
    ranks = [[vpid for run in runs for vpid in range(*run)] for runs in job["ranks"]]
    size, local = sum(map(len, ranks)), ranks[job["node"]]
    entries: list[Entry] = [
        ("pmix.jobid", STRING, namespace),
        ("pmix.univ.size", UINT32, job["universe"]),
        ("pmix.max.size", UINT32, max(size, job["universe"])),
        ("pmix.job.size", UINT32, size),
        ("pmix.job.napps", UINT32, job["programs"]),
        ("pmix.num.nodes", UINT32, len(ranks)),
        ("pmix.nmap", STRING, ",".join(job["hosts"])),
        ("pmix.pmap", STRING, ";".join(",".join(map(str, own)) for own in ranks)),
        ("pmix.lpeers", STRING, ",".join(map(str, local))),
        ("pmix.local.size", UINT32, len(local)),
        ("pmix.node.size", UINT32, len(local)),
        ("pmix.lldr", RANK, local[0]),
        ("pmix.tmpdir", STRING, folder),
        ("pmix.nsdir", STRING, f"{folder}/job"),
        ("pmix.tdir.rmclean", BOOL, True),
    ]
    if job["oversubscribed"]:  # Open MPI heeds the key, whatever its value
        entries.append(("pmix.ndosub", BOOL, True))
    for node, own in enumerate(ranks):
        for place, vpid in enumerate(own):
            facts: list[Entry] = [
                ("pmix.rank", RANK, vpid),
                ("pmix.grank", RANK, vpid),
                ("pmix.lrank", UINT16, place),
                ("pmix.nrank", UINT16, place),
                ("pmix.nodeid", UINT32, node),
                ("pmix.hname", STRING, job["hosts"][node]),
            ]
            if vpid in job["local"]:
                program, cpus, locality = job["local"][vpid]
                facts += [("pmix.appnum", UINT32, program), ("pmix.cpuset", STRING, f"hwloc:{cpus}")]
                facts += [("pmix.locstr", STRING, locality)] * bool(locality)
            entries.append(("pmix.pdata", ARRAY, facts))
    return entries
