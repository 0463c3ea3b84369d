"""The placement file: each node's switch, CU and boards."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from pyrte.errors import PyrteError
from pyrte.placement import hostlist
from pyrte.placement.textfile import positive, read_lines, settings

if TYPE_CHECKING:
    from pyrte.jobmap import NodeRecord

Places = dict[str, dict[str, str]]  # by lower-case host name

_KEYS = {"switch": "switch", "cu": "cu", "boards": "boards"}


def parse(lines: Iterable[tuple[str, list[str]]]) -> Places:
    places: Places = {}
    budget = 8 * hostlist.MOST_HOSTS  # a node may be on several lines
    for source, (names, *words) in lines:
        given = settings(words, _KEYS, "switch=NAME, cu=NAME or boards=N", source)
        if "boards" in given:
            given["boards"] = str(positive(given["boards"], "boards", source))
        for name in hostlist.expand(names, source, min(budget, hostlist.MOST_HOSTS)):
            budget -= 1
            place = places.setdefault(name.lower(), {})
            for key, value in given.items():
                if place.setdefault(key, value) != value:
                    raise PyrteError(f"{source}: {name} has {key}={value} here, but {key}={place[key]} above")
            if "boards" in given:
                place["boards_source"] = source
    return places


def read(path: str) -> Places:
    places = parse(read_lines(path))
    if not places:
        raise PyrteError(f"{path} names no node")
    return places


def apply(places: Places, record: NodeRecord, *aliases: str, packages: int = 0) -> None:
    """Set what is known of a node, which has that many packages if they are known."""
    names = [name.lower() for name in (*aliases, record["hostname"])]
    place = next((places[name] for name in names + [name.partition(".")[0] for name in names] if name in places), {})
    record["switch"] = place.get("switch", record["switch"])
    record["cu"] = place.get("cu", record["cu"])
    record["boards"] = int(place.get("boards", record["boards"]))
    if "boards" in place and packages % record["boards"]:
        raise PyrteError(
            f"{place['boards_source']}: boards={place['boards']} does not divide the {packages} packages of {names[0]}"
        )


def format_places(places: Places) -> str:
    alike: dict[str, list[str]] = {}
    for name, place in places.items():
        alike.setdefault(" ".join(f"{key}={value}" for key, value in place.items()), []).append(name)
    lines = [(hostlist.compress(names), values) for values, names in alike.items()]
    width = min(max((len(names) for names, _ in lines), default=0), 40)
    return "".join(f"{names:{width}}  {values}".rstrip() + "\n" for names, values in lines)
