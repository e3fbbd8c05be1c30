"""Includes point one way, each dependency stays in its room, and no folder is crowded."""

import collections
import graphlib
import re
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src"
# Each room, and those that it may include, with all that they may.
BELOW = {
    "include": [],
    "base": [],
    "os": ["base"],
    "source": ["os"],
    "decode": ["source"],
    "layout": ["decode"],
    "format": ["layout"],
    "discover": ["format"],
    "backend": ["layout"],
    "service": ["backend"],
    "fs": ["service", "discover"],
    "lib": ["discover", "backend"],
    "preload": ["lib"],
    "ctl": ["preload"],
    "python": [],  # it has only the public headers
    "launcher": [],
}
# What a client needs to talk to a service.
CLIENT = ("service/protocol/", "service/client/")
CONFINED = {"fuse": "fs/", "cuda": "backend/cuda/", "zlib": ("decode/", "format/io/")}
MOST_FILES = 20


def includes(quotes):
    pattern = re.compile(rf"^#include {quotes[0]}(.+){quotes[1]}", re.MULTILINE)
    return {
        str(path.relative_to(SOURCE)): pattern.findall(path.read_text())
        for path in SOURCE.rglob("*")
        if path.suffix in (".c", ".h", ".cu")
    }


def own_includes():
    """Each header by its path from src/, also where it is named from beside it."""
    return {
        path: [h if "/" in h else str(Path(path).with_name(h)) for h in headers]
        for path, headers in includes('""').items()
    }


def reachable(room):
    return {room}.union(*map(reachable, BELOW[room]))


def room_of(path):
    return path.split("/")[0]


def test_a_room_includes_only_those_below_it():
    assert {path.name for path in SOURCE.iterdir() if path.is_dir()} == set(BELOW)
    wrong = [
        (path, header)
        for path, headers in own_includes().items()
        for header in headers
        if room_of(header) not in reachable(room_of(path))
        and not (room_of(path) == "lib" and header.startswith(CLIENT))
    ]
    assert wrong == []


def test_modules_form_no_circle():
    """A module is a header with its source."""
    graph = collections.defaultdict(set)
    for path, headers in own_includes().items():
        module = Path(path).with_suffix("")
        graph[module] |= {Path(header).with_suffix("") for header in headers} - {module}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 200


def test_libraries_stay_in_their_rooms():
    wrong = [
        (path, header)
        for path, headers in includes("<>").items()
        for header in headers
        for name, rooms in CONFINED.items()
        if Path(header).name.startswith(name) and not path.startswith(rooms)
    ]
    assert wrong == []


def test_no_folder_is_crowded():
    counts = collections.Counter(
        path.parent for path in SOURCE.rglob("*") if path.suffix in (".c", ".cu", ".py")
    )
    assert counts and {folder: n for folder, n in counts.items() if n > MOST_FILES} == {}
