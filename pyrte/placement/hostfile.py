"""--host, the hostfiles of Open MPI, MPICH and SGE, and Open MPI's rankfile."""

from __future__ import annotations

import re

from pyrte.errors import PyrteError
from pyrte.options import MOST_RANKS
from pyrte.placement import hostlist
from pyrte.placement.plan import Host, Pin, UnknownHost
from pyrte.placement.textfile import positive, read_lines, settings, split_words

_KEYS = {
    **dict.fromkeys(("slots", "slot", "cpu", "cpus", "count"), "slots"),
    **dict.fromkeys(("max_slots", "max-slots", "slots-max", "slots_max"), "max_slots"),
    **dict.fromkeys(("user", "username", "user-name", "user_name"), "user"),
    "port": "port",
    "ifhn": "ifhn",
}
_EXPECTED = "slots=N, max_slots=N, user=NAME, port=N or ifhn=ADDRESS"
_USER = re.compile(r"\w[\w.@\\-]{0,254}", re.ASCII)  # never an option of ssh


class Hosts(dict[str, Host]):
    """By lower-case name. A host that is named again gets more slots."""

    mentions = 0

    def add(
        self, text: str, source: str, slots: int | None, limit: int | None = None, access: dict[str, str] | None = None
    ) -> None:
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
                    host = self[name.lower()] = Host(name, count, source, limit)
                else:
                    host.slots = (host.slots or 1) + (count or 1)
                    host.limit = host.limit and limit and host.limit + limit
                for key, value in (access or {}).items():
                    if host.access.setdefault(key, value) != value:
                        raise PyrteError(f"{source}: {name} has {key}={value} here, but {key}={host.access[key]} above")

    def result(self, source: str) -> list[Host]:
        if not self:
            raise PyrteError(f"{source} names no host")
        return list(self.values())


def parse_hosts(text: str) -> list[Host]:
    """As in Open MPI, each mention without a count is one slot."""
    hosts = Hosts()
    for word in split_words(text):
        hosts.add(word, "--host", 1)
    return hosts.result("--host")


def read_hostfile(path: str, lines_are_slots: bool = False) -> list[Host]:
    """A bare name has one slot per core, unless the file repeats a host, as schedulers' files do."""
    hosts = Hosts()
    for source, (names, *words) in read_lines(path):
        if len(words) > 1 and words[0].isdecimal() and "@" in words[1]:  # SGE's: host, slots, queue@host, CPUs
            words = [f"slots={words[0]}"]
        given = settings(words, _KEYS, _EXPECTED, source)
        slots, limit = (
            positive(given.pop(name), name, source) if name in given else None for name in ("slots", "max_slots")
        )
        if slots and names.count(":") == 1:
            raise PyrteError(f"{source}: the slots are given twice, by host:N and by slots=N")
        if slots and limit and slots > limit:
            raise PyrteError(f"{source}: slots={slots} is more than max_slots={limit}")
        _check_access(given, names, source)
        hosts.add(names, source, slots or limit, limit, given)
    if lines_are_slots or hosts.mentions > len(hosts):
        for host in hosts.values():
            host.slots = host.slots or 1
    return hosts.result(path)


def _check_access(access: dict[str, str], names: str, source: str) -> None:
    if "user" in access and not _USER.fullmatch(access["user"]):
        raise PyrteError(f'{source}: expected user=NAME, found "user={access["user"][:80]}"')
    if "user" in access and "@" in names:
        raise PyrteError(f"{source}: the user is given twice, by user@host and by user=NAME")
    port = access.get("port", "22")
    if not (port.isascii() and port.isdecimal() and len(port) < 6 and 0 < int(port) < 1 << 16):
        raise PyrteError(f'{source}: expected port=N with N from 1 to 65535, found "port={port[:80]}"')
    if "ifhn" in access and hostlist.expand(access["ifhn"], source) != [access["ifhn"]]:
        raise PyrteError(f'{source}: expected ifhn=ADDRESS with one name or address, found "{access["ifhn"][:80]}"')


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
                raise UnknownHost(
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
