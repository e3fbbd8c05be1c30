"""Batches of tensors, each for one slab, and the pieces of the checkpoint that fill them."""

from typing import NamedTuple

from .. import _native
from .checkpoint import Checkpoint, Entry

# Few enough allocations to cost nothing, small enough that one kept tensor keeps little else.
SLAB_SIZE = 256 << 20
# That of a checkpoint's layout, so that neighbours there are neighbours in a slab.
ALIGNMENT = 256
LAYOUT = -1
# Seconds between looks at Ctrl-C and redrawings of the bar.
PERIOD = 0.05

# A tensor's number or LAYOUT, an offset in that, a length, and where it goes.
Piece = tuple[int, int, int, int]


class Batch(NamedTuple):
    """What goes into one slab."""

    size: int
    entries: list[Entry]
    places: list[int]
    pieces: list[Piece]

    def pieces_within(self, low: int, high: int, address: int) -> list[Piece]:
        """The pieces that fill bytes LOW to HIGH of a slab at ADDRESS."""
        spans = ((p, max(p[3], low), min(p[3] + p[2], high)) for p in self.pieces)
        return [(p[0], p[1] + a - p[3], b - a, address + a) for p, a, b in spans if a < b]


def read_to_host(checkpoint: Checkpoint, pieces: list[Piece], owner: object) -> None:
    """Returns when PIECES have arrived in OWNER's memory."""
    copy = _native.start(checkpoint.handle, pieces, False, owner)
    try:
        while _native.wait(copy, PERIOD) is not None:
            pass
    finally:
        _native.stop(copy)


def plan(entries: list[Entry], cut_by_rows: bool, limit: int = SLAB_SIZE) -> list[Batch]:
    """Batches of at most LIMIT bytes, or of one larger tensor.

    Neighbours share a piece, so a whole checkpoint takes one piece a slab. With CUT_BY_ROWS, a
    slice of several ranges is gathered, with a piece for each.
    """
    batches = []
    packed = 0
    while packed < len(entries):
        batches.append(Batch(*_native.pack(entries, packed, limit, cut_by_rows)))
        packed += len(batches[-1].entries)
    return batches
