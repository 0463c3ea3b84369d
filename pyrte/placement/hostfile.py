"""--host, Open MPI's and MPICH's hostfiles, and Open MPI's rankfile."""

from __future__ import annotations

import re

from pyrte.errors import PyrteError
from pyrte.options import MOST_RANKS
from pyrte.placement import hostlist
from pyrte.placement.plan import Host, Pin
from pyrte.placement.textfile import positive, read_lines, settings, split_words

_KEYS = dict.fromkeys(("slots", "slot", "cpu", "cpus", "count"), "slots") | dict.fromkeys(
    ("max_slots", "max-slots", "slots-max", "slots_max"), "max_slots"
)


class _Hosts(dict[str, Host]):
    """By lower-case name. A host that is named again gets more slots."""

    mentions = 0

    def add(self, text: str, source: str, slots: int | None, limit: int | None = None) -> None:
        for item in hostlist.split(text):
            count = slots
            if item.count(":") == 1:  # more are an IPv6 address
                item, number = item.split(":")
                if not number.isdecimal():
                    raise PyrteError(f'{source}: expected host:N, found "{item[:80]}:{number[:80]}"')
                count = positive(number, "slots", source)
            for name in hostlist.expand(item, source, hostlist.MOST_HOSTS - len(self)):
                self.mentions += 1
                if self.mentions > MOST_RANKS:
                    raise PyrteError(f"{source}: hosts are named more than {MOST_RANKS:,} times")
                if (host := self.get(name.lower())) is None:
                    self[name.lower()] = Host(name, count, source, limit)
                else:
                    host.slots = (host.slots or 1) + (count or 1)
                    host.limit = host.limit and limit and host.limit + limit

    def result(self, source: str) -> list[Host]:
        if not self:
            raise PyrteError(f"{source} names no host")
        return list(self.values())


def parse_hosts(text: str) -> list[Host]:
    """As in Open MPI, each mention without a count is one slot."""
    hosts = _Hosts()
    for word in split_words(text):
        hosts.add(word, "--host", 1)
    return hosts.result("--host")


def read_hostfile(path: str) -> list[Host]:
    hosts = _Hosts()
    for source, (names, *words) in read_lines(path):
        given = {
            name: positive(value, name, source)
            for name, value in settings(words, _KEYS, "slots=N or max_slots=N", source).items()
        }
        limit = given.get("max_slots")
        if "slots" in given and names.count(":") == 1:
            raise PyrteError(f"{source}: the slots are given twice, by host:N and by slots=N")
        if limit is not None and given.get("slots", 0) > limit:
            raise PyrteError(f"{source}: slots={given['slots']} is more than max_slots={limit}")
        hosts.add(names, source, given.get("slots", limit), limit)
    return hosts.result(path)


def read_rankfile(path: str, hosts: list[Host]) -> list[Pin]:
    """Each rank's place. `hosts` are those of the hostfile or allocation; if there are none, they are added."""
    fixed = bool(hosts)
    index_of = {host.name.lower(): index for index, host in enumerate(hosts)}
    pins: dict[int, Pin] = {}
    for source, words in read_lines(path):
        line = " ".join(words)
        match = re.fullmatch(r"rank ?(\d{1,9})=(\S+) slots?=([\d,:;*-]+)", line, re.IGNORECASE | re.ASCII)
        if match is None:
            raise PyrteError(f'{source}: expected "rank N=host slot=[package:]cores", found "{line[:80]}"')
        rank, name = int(match[1]), match[2]
        if relative := re.fullmatch(r"\+n(\d{1,9})", name, re.IGNORECASE):
            if not fixed or int(relative[1]) >= len(hosts):
                raise PyrteError(
                    f"{source}: {name} needs a hostfile or an allocation with {int(relative[1]) + 1} hosts"
                )
            name = hosts[int(relative[1])].name
        if name.lower() not in index_of:
            if fixed:
                raise PyrteError(
                    f'{source}: unknown host "{name}": the job has {hostlist.compress(h.name for h in hosts)}'
                )
            if hostlist.expand(name, source) != [name]:
                raise PyrteError(f'{source}: expected one host, found "{name[:80]}"')
            index_of[name.lower()] = len(hosts)
            hosts.append(Host(name, None, source))
        if rank in pins:
            raise PyrteError(f"{source}: rank {rank} was already placed at {pins[rank].source}")
        pins[rank] = Pin(index_of[name.lower()], match[3], source)
    missing = next(rank for rank in range(len(pins) + 1) if rank not in pins)
    if missing < len(pins) or not pins:
        raise PyrteError(f"{path} has no line for rank {missing}")
    return [pins[rank] for rank in range(len(pins))]
