"""Which of the engine's paths a piece of a program takes."""

from collections import Counter
from contextlib import contextmanager

from pyrte._engine import count_paths


@contextmanager
def paths_taken():
    """Gives a Counter, which afterwards has this rank's uses of each path."""
    before, taken = count_paths(), Counter()
    yield taken
    taken.update({path: count - before[path] for path, count in count_paths().items() if count > before[path]})
