"""Which CPUs each of a node's ranks gets."""

from __future__ import annotations

from pyrte._cpuset import CpuSet
from pyrte.errors import PyrteError
from pyrte.locality import Locality

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.hardware.topology import Topology
    from pyrte.placement.policy import Policy

    Seat = tuple[int, int]  # the object that a rank was mapped to, and its CPU mask


class Machine:
    """A topology, and the CPUs of it that the job may use. Equal nodes share one."""

    def __init__(self, topology: Topology, allowed: int) -> None:
        self.topology = topology
        self.allowed = allowed
        self.threads = self.objects(Locality.HWTHREAD)
        self.threads += [1 << cpu for cpu in CpuSet.from_mask(allowed) - topology.cpus]
        cores = self.objects(Locality.CORE)
        self.cores = (
            cores + [thread for thread in self.threads if not thread & sum(cores)] if sum(cores) != allowed else cores
        )
        self._seats: dict[int, list[Seat]] = {}
        self._narrowed: dict[str, Machine] = {}

    def narrowed(self, cores: str, host: str) -> Machine:
        if cores not in self._narrowed:
            self._narrowed[cores] = Machine(self.topology, self.pinned(cores, host, "--cpu-set"))
        return self._narrowed[cores]

    def objects(self, level: Locality) -> list[int]:
        if level == Locality.NODE:
            return [self.allowed]
        return [mask for cpus in self.topology.objects(level) if (mask := cpus.mask & self.allowed)]

    def units(self, policy: Policy, within: int = -1) -> list[int]:
        """What a rank occupies: cores, or hardware threads."""
        return [unit for unit in (self.threads if policy.threads else self.cores) if unit & within]

    def targets(self, level: Locality, host: str) -> list[int]:
        if not (objects := self.objects(level)):
            raise PyrteError(f"{host} has no {str(level.name).lower()} to map or bind to")
        return objects

    def capacity(self, policy: Policy, host: str) -> int:
        """The ranks that fit before the node is oversubscribed."""
        targets = self.targets(policy.level, host)
        if policy.per_object:
            return policy.per_object * len(targets)
        return sum(len(self.units(policy, target)) // (policy.width or 1) for target in targets)

    def seats(self, count: int, policy: Policy, host: str) -> list[Seat]:
        """The places of `count` ranks, in the order in which they are mapped."""
        if count not in self._seats:
            targets = self.targets(policy.level, host)
            order = self._deal(count, targets, policy)
            masks = [iter(self._bind(order.count(i), target, policy, host)) for i, target in enumerate(targets)]
            unbound = count > len(self.threads) and policy.bind is None and not policy.width
            self._seats[count] = [(index, self.allowed if unbound else next(masks[index])) for index in order]
        return self._seats[count]

    def _deal(self, count: int, targets: list[int], policy: Policy) -> list[int]:
        if policy.per_object:
            return [place // policy.per_object % len(targets) for place in range(count)]
        room = [len(self.units(policy, target)) // (policy.width or 1) for target in targets]
        order = [index for turn in range(max(room)) for index in range(len(targets)) if room[index] > turn]
        return (order + [place % len(targets) for place in range(count - len(order))])[:count]

    def _bind(self, count: int, target: int, policy: Policy, host: str) -> list[int]:
        if policy.bind == Locality.NODE or not count:
            return [self.allowed] * count
        units = self.units(policy, target)
        if policy.width:
            places = [sum(units[i : i + policy.width]) for i in range(0, len(units) - policy.width + 1, policy.width)]
        elif policy.bind is None:
            return self._even_shares(count, target)
        else:
            objects = self.targets(policy.bind, host)
            places = [mask for unit in units for mask in objects if mask & unit]
        if count > len(places) and not (places and policy.overload):
            unit = "hardware threads" if policy.threads else "cores"
            where = host if policy.level == Locality.NODE else f"a {str(policy.level.name).lower()} of {host}"
            raise PyrteError(
                f"cannot bind {count} ranks to {policy.width or 1} of the {len(units)} {unit} of {where} each "
                f"(CPUs {CpuSet.from_mask(target)}): use fewer ranks, or --bind-to none"
            )
        return [places[place % len(places)] for place in range(count)]

    def _even_shares(self, count: int, target: int) -> list[int]:
        for units in (self.cores, self.threads):
            units = [unit for unit in units if unit & target]
            if count <= len(units):
                bounds = [-(-len(units) * i // count) for i in range(count + 1)]
                return [sum(units[bounds[i] : bounds[i + 1]]) for i in range(count)]
        return [target] * count

    def pinned(self, listed: str, host: str, source: str) -> int:
        """The CPUs of a rankfile's slot list, such as 0-3 or 0:1,2;1:*. Numbers are hwloc's logical ones."""
        cores = [cpus.mask for cpus in self.topology.objects(Locality.CORE) or self.topology.objects(Locality.HWTHREAD)]
        packages = [cpus.mask for cpus in self.topology.objects(Locality.PACKAGE)]

        def pick(text: str, masks: list[int], what: str) -> list[int]:
            try:
                return masks if text == "*" else [masks[index] for index in CpuSet(text or "-")]
            except ValueError:
                raise PyrteError(f'{source}: expected slot=[package:]cores, found "slot={listed[:80]}"') from None
            except IndexError:
                raise PyrteError(
                    f"{source}: slot={listed[:80]} cannot be met: {host} has {len(masks)} {what}"
                ) from None

        mask = 0
        for item in listed.split(";"):
            package, colon, numbers = item.rpartition(":")
            for within in pick(package, packages, "packages") if colon else [-1]:
                mask |= sum(
                    pick(numbers, [core for core in cores if core & within], "cores" + " in that package" * len(colon))
                )
        if any(core & mask and not core & self.allowed for core in cores):
            raise PyrteError(
                f"{source}: slot={listed[:80]} is CPUs {CpuSet.from_mask(mask)}, "
                f"but the job has only {CpuSet.from_mask(self.allowed)} on {host}"
            )
        return mask & self.allowed


def bind_tasks(topology: Topology, inherited: list[int], policy: Policy, host: str) -> list[int]:
    """The masks of tasks that Slurm placed. By default tasks with one mask share it out, so distinct masks stay."""
    union = 0
    for mask in inherited:
        union |= mask
    groups: dict[int, list[int]] = {}
    for task, mask in enumerate(inherited):
        groups.setdefault(union if policy.given else mask, []).append(task)
    masks = list(inherited)
    for mask, tasks in groups.items():
        seats = Machine(topology, mask).seats(len(tasks), policy, host)
        if policy.rank_by == "fill":
            seats = sorted(seats, key=lambda seat: seat[0])
        for task, (_, cpus) in zip(tasks, seats, strict=True):
            masks[task] = cpus
    return masks
