"""--preload: importing modules once per node, so that they behave as if each rank had imported them."""

from __future__ import annotations

import gc
import os
import sys

from pyrte._cpuset import CpuSet
from pyrte.errors import PyrteError
from pyrte.rank import threads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pyrte.wire.records import StartOrder


class Preload:
    def __init__(self, modules: list[str]) -> None:
        self._modules = modules
        self._generators: Generators | None = None
        self._ready = False

    def before_fork(self, order: StartOrder) -> None:
        if self._ready:
            return
        gc.enable()
        if self._modules:
            self._import(order)
        gc.freeze()  # or each rank's collector would copy every page that the ranks share
        self._ready = True

    def _import(self, order: StartOrder) -> None:
        inherited = os.sched_getaffinity(0)
        if order["program"] is not None:
            os.environ.update(order["program"]["environment"])
        threads.limit_pools(order["oversubscribed"])
        # A BLAS library counts the CPUs when it is loaded, and each rank will have only its share.
        os.sched_setaffinity(0, CpuSet.from_mask(order["cpus"]))
        try:
            with Generators() as self._generators:
                for module in self._modules:
                    __import__(module)
        except Exception as error:
            raise PyrteError(f"--preload {module}: {error}") from None
        finally:
            os.sched_setaffinity(0, inherited)

    def after_fork(self) -> None:
        if self._generators is not None:
            self._generators.part_from_other_ranks()


class Generators:
    """The random generators that are made in a `with` block. Those without a seed must differ from rank to rank."""

    def __enter__(self) -> Generators:
        import random

        self._random: Any = random
        self._seeded: dict[Any, bool] = {}  # by random.Random
        self._entropy: set[int] = set()  # what NumPy has drawn from the system, by way of random.SystemRandom
        self._originals = seed, urandom, _ = random.Random.seed, self._random._urandom, random.seed

        def noting_seed(generator: Any, a: Any = None, version: int = 2) -> None:
            self._seeded[generator] = a is not None
            seed(generator, a, version)

        def noting_urandom(size: int) -> Any:
            data = urandom(size)
            self._entropy.add(int.from_bytes(data, "big"))
            return data

        self._replace(noting_seed, noting_urandom, noting_seed.__get__(self._random._inst))
        return self

    def _replace(self, *functions: object) -> None:
        self._random.Random.seed, self._random._urandom, self._random.seed = functions

    def __exit__(self, *_: object) -> None:
        self._replace(*self._originals)
        self._shared_state = self._random.getstate()
        numpy = sys.modules.get("numpy.random")
        found = [item for item in gc.get_objects() if issubclass(type(item), numpy.BitGenerator)] if numpy else []
        self._of_numpy = [item for item in found if type(getattr(item._seed_seq, "entropy", None)) is int]

    def part_from_other_ranks(self) -> None:
        for generator, seeded in self._seeded.items():
            if not seeded:
                generator.seed()
            elif generator is self._random._inst:  # Python reseeds this one at a fork
                generator.setstate(self._shared_state)
        for generator in self._of_numpy:
            if generator._seed_seq.entropy in self._entropy:
                generator.__init__()  # with new entropy, also for what it will spawn
