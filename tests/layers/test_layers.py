"""Includes point one way, and each dependency stays in its room."""

import graphlib
import re
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src"
BELOW = {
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
    "python": ["lib"],
    "include": [],
}
# What a client needs to talk to a service.
PROTOCOL = ("service/protocol/", "service/client/")
# Includes that still point upwards, from a room to headers.
UPWARDS = {"format": "discover/", "source": "decode/cache.h"}
# Rooms whose files are the parts of one thing, which they share a struct of.
WHOLES = ("fs/", "decode/")
CONFINED = {"fuse": "fs/", "cuda": "backend/cuda/", "zlib": ("decode/", "format/io/")}


def includes(quotes):
    pattern = re.compile(rf"^#include {quotes[0]}(.+){quotes[1]}", re.MULTILINE)
    return {
        str(path.relative_to(SOURCE)): pattern.findall(path.read_text())
        for path in SOURCE.rglob("*.[ch]")
    }


def reachable(layer):
    return {layer}.union(*map(reachable, BELOW[layer]))


def layer_of(path):
    return path.split("/")[0]


def test_a_layer_includes_only_those_below_it():
    wrong = [
        (path, header)
        for path, headers in includes('""').items()
        for header in headers
        if "/" in header
        and layer_of(header) not in reachable(layer_of(path))
        and not (layer_of(path) == "lib" and header.startswith(PROTOCOL))
        and not header.startswith(UPWARDS.get(layer_of(path), ()))
    ]
    assert wrong == []


def test_modules_form_no_circle():
    """A module is a header with its source."""
    graph = {}
    for path, headers in includes('""').items():
        if not path.startswith(WHOLES):
            graph.setdefault(path[:-2], set()).update({h[:-2] for h in headers} - {path[:-2]})
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 80


def test_libraries_stay_in_their_rooms():
    wrong = [
        (path, header)
        for path, headers in includes("<>").items()
        for header in headers
        for name, rooms in CONFINED.items()
        if Path(header).name.startswith(name) and not path.startswith(rooms)
    ]
    assert wrong == []
