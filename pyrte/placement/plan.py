"""Which host each rank goes to, and in which order."""

from __future__ import annotations

from pyrte.errors import PyrteError
from pyrte.options import MOST_RANKS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from pyrte.jobmap import Placed
    from pyrte.placement.binding import Machine, Seat
    from pyrte.placement.policy import Policy


class Host:
    def __init__(self, name: str, slots: int | None, source: str, limit: int | None = None) -> None:
        self.name = name
        self.slots = slots  # None for one per core
        self.source = source  # where the user named it
        self.limit = limit
        self.access: dict[str, str] = {}  # a hostfile's user=, port= and ifhn=
        self.here = False  # a scheduler means this machine by the name, though the machine calls itself otherwise


class UnknownHost(PyrteError):
    """A host was named that the hostfile or the allocation does not have."""


class Pin:
    """A line of a rankfile."""

    def __init__(self, host: int, cores: str, source: str) -> None:
        self.host = host
        self.cores = cores  # the text after "slot=", which in a rankfile names cores and is no count of ranks
        self.source = source


class Request:
    """What the user asked for: everything that a plan needs but the hosts' hardware."""

    def __init__(
        self,
        hosts: list[Host],
        policy: Policy,
        counts: Sequence[int | None],  # per program; None for all free slots
        subsets: Sequence[dict[int, int | None] | None] = (),  # per program: its own hosts, and their slots
        pins: list[Pin] | None = None,
        scheduler: str | None = None,  # "Slurm", "PBS", "LSF" or "SGE", if it has given the job all of the hosts
    ) -> None:
        self.hosts = hosts
        self.policy = policy
        self.counts = counts
        self.subsets = subsets or [None] * len(counts)
        self.pins = pins
        self.scheduler = scheduler

    def _usable(self, machines: list[Machine]) -> list[Machine]:
        if (cores := self.policy.cores) is None:
            return machines
        return [machine.narrowed(cores, host.name) for host, machine in zip(self.hosts, machines, strict=True)]

    def slots(self, machines: list[Machine]) -> list[int]:
        if self.policy.per_host:
            return [self.policy.per_host] * len(self.hosts)
        fits: dict[Machine, int] = {}
        slots = []
        for host, machine in zip(self.hosts, self._usable(machines), strict=True):
            if machine not in fits:
                fits[machine] = machine.capacity(self.policy, host.name)
            given = fits[machine] if host.slots is None or self.policy.per_object else host.slots
            slots.append(min(given, fits[machine]) if self.policy.width else given)
        return slots

    def plan(self, machines: list[Machine]) -> list[list[Placed]]:
        """Each host's ranks, in ascending order."""
        policy = self.policy
        if self.pins is not None:
            placed = self._pinned(self.pins, self._usable(machines))
        elif policy.per_host and policy.oversubscribe and policy.rank_by != "node":
            placed = self._in_blocks(policy.per_host, self._usable(machines))
        else:
            placed = self._by_slots(self.slots(machines), self._usable(machines))
        policy.check_size(sum(map(len, placed)))
        return placed

    def _in_blocks(self, size: int, machines: list[Machine]) -> list[list[Placed]]:
        """Hydra's way: each host takes `size` ranks in turn, for as many rounds as it takes."""
        dealt: dict[tuple[int, ...], int] = {}  # programs with the same hosts go on where the last one stopped
        ranks: list[list[tuple[int, int]]] = [[] for _ in self.hosts]
        vpid = 0
        for program, (count, subset) in enumerate(zip(self.counts, self.subsets, strict=True)):
            hosts = tuple(subset or range(len(self.hosts)))
            start = dealt.get(hosts, 0)
            dealt[hosts] = start + (count or size * len(hosts))
            if dealt[hosts] > MOST_RANKS:
                raise PyrteError(f"{size:,} ranks on each host make more than {MOST_RANKS:,}")
            for turn in range(start, dealt[hosts]):
                ranks[hosts[turn // size % len(hosts)]].append((vpid, program))
                vpid += 1
        placed = []
        for host, machine, own in zip(self.hosts, machines, ranks, strict=True):
            if len(own) > (host.limit or MOST_RANKS):
                raise PyrteError(f"{host.source}: max_slots allows {host.limit} ranks on {host.name}, not {len(own)}")
            seats = machine.seats(len(own), self.policy, host.name)
            placed.append([(*rank, mask) for rank, (_, mask) in zip(own, seats, strict=True)])
        return placed

    def _by_slots(self, free: list[int], machines: list[Machine]) -> list[list[Placed]]:
        turns = [int(self.policy.by_node)] * len(free)
        if self.policy.span:
            turns = [len(machine.objects(self.policy.level)) for machine in machines]
        shares: list[list[int]] = []
        for count, subset in zip(self.counts, self.subsets, strict=True):
            shares.append(
                self._share(count, subset, free, turns, [sum(column) for column in zip(*shares, strict=True)])
            )
            free = [max(slots - taken, 0) for slots, taken in zip(free, shares[-1], strict=True)]
        seats = [
            iter(machine.seats(sum(column), self.policy, host.name))
            for host, machine, column in zip(self.hosts, machines, zip(*shares, strict=True), strict=True)
        ]
        placed: list[list[Placed]] = [[] for _ in self.hosts]
        vpid = 0
        for program, share in enumerate(shares):
            own = [[next(remaining) for _ in range(count)] for remaining, count in zip(seats, share, strict=True)]
            for host, mask in _in_rank_order(own, self.policy.rank_by):
                placed[host].append((vpid, program, mask))
                vpid += 1
        return placed

    def _share(
        self,
        count: int | None,
        subset: dict[int, int | None] | None,
        free: list[int],
        turns: list[int],
        used: list[int],
    ) -> list[int]:
        policy = self.policy
        limits = [(host.limit or MOST_RANKS) - (used[index] if used else 0) for index, host in enumerate(self.hosts)]
        if subset is not None:
            own = {} if policy.per_object or policy.per_host or policy.width else subset
            free = [(own.get(index) or slots) if index in subset else 0 for index, slots in enumerate(free)]
            limits = [limit if index in subset else 0 for index, limit in enumerate(limits)]
        free = [min(pair) for pair in zip(free, limits, strict=True)]
        count = sum(free) if count is None else count
        if not 0 < count <= MOST_RANKS:
            raise PyrteError(f"the hosts have {count:,} slots that fit; a program needs 1 to {MOST_RANKS:,} ranks")
        if policy.per_object and count > sum(free):
            raise PyrteError(f"--map-by ppr:{policy.per_object} has room for {sum(free)} ranks, not {count}")
        if not policy.oversubscribe and count > sum(free):
            cause = f"-npernode {policy.per_host}" if policy.per_host else "--nooversubscribe"
            raise PyrteError(f"{cause} leaves room for {sum(free)} ranks, not {count}")
        if count > sum(limits):
            source = next(host.source for host in self.hosts if host.limit)
            raise PyrteError(f"{source}: max_slots allows {sum(limits)} ranks on all hosts, not {count}")
        return distribute(count, free, limits, turns)

    def _pinned(self, pins: list[Pin], machines: list[Machine]) -> list[list[Placed]]:
        asked = sum(count or 0 for count in self.counts)
        counts = [len(pins) - asked if count is None else count for count in self.counts]
        if sum(counts) > len(pins) or min(counts) < 1:
            raise PyrteError(f"{pins[-1].source}: the rankfile ends with no line for rank {len(pins)}")
        programs = (program for program, count in enumerate(counts) for _ in range(count))
        placed: list[list[Placed]] = [[] for _ in self.hosts]
        masks: dict[tuple[Machine, str], int] = {}
        for vpid, (pin, program) in enumerate(zip(pins, programs, strict=False)):
            key = machines[pin.host], pin.cores
            if key not in masks:
                masks[key] = key[0].pinned(pin.cores, self.hosts[pin.host].name, pin.source)
            placed[pin.host].append((vpid, program, masks[key]))
        return placed


def distribute(count: int, free: list[int], limits: list[int], turns: Sequence[int] = ()) -> list[int]:
    """Ranks per host: free slots first, and the rest evenly. A host takes `turns` ranks at a time, or all it can."""
    shares, open_hosts = [0] * len(free), [index for index, slots in enumerate(free) if slots]
    left = within = min(count, sum(free))
    while left:
        for index in open_hosts:
            given = min(left, free[index] - shares[index], (turns and turns[index]) or left)
            shares[index] += given
            left -= given
        open_hosts = [index for index in open_hosts if shares[index] < free[index]]
    extra = _evenly(count - within, [limit - share for limit, share in zip(limits, shares, strict=True)])
    return [share + more for share, more in zip(shares, extra, strict=True)]


def _evenly(count: int, room: list[int]) -> list[int]:
    shares = [0] * len(room)
    while count:
        open_hosts = [index for index, share in enumerate(shares) if share < room[index]]
        each = max(count // len(open_hosts), 1)
        for index in open_hosts[:count]:
            given = min(each, room[index] - shares[index])
            shares[index] += given
            count -= given
    return shares


def _in_rank_order(seats: list[list[Seat]], rank_by: str) -> list[tuple[int, int]]:
    """(host, mask) for rank 0, rank 1, ..."""
    if rank_by == "fill":
        seats = [sorted(own, key=lambda seat: seat[0]) for own in seats]
    if rank_by in ("slot", "fill"):
        return [(host, mask) for host, own in enumerate(seats) for _, mask in own]
    turns: list[list[tuple[int, int]]] = [[] for _ in range(max(map(len, seats)))]
    for host, own in enumerate(seats):
        taken: dict[int, int] = {}  # a turn visits each node, or with span each object, once
        for target, mask in sorted(own, key=lambda seat: seat[0]) if rank_by == "span" else own:
            group = target if rank_by == "span" else 0
            taken[group] = taken.get(group, -1) + 1
            turns[taken[group]].append((host, mask))
    return [place for turn in turns for place in turn]
