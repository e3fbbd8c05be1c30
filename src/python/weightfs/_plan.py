"""Packing tensors into slabs, and the pieces of the checkpoint that fill each."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from ._checkpoint import Entry

# Few enough allocations to cost nothing, small enough that one kept tensor keeps little else.
SLAB_SIZE = 256 << 20
# That of a checkpoint's layout, so that neighbours there are neighbours in a slab.
ALIGNMENT = 256
LAYOUT = -1

# A tensor's number or LAYOUT, an offset in that, a length, and where it goes.
Piece = tuple[int, int, int, int]


@dataclass
class Batch:
    """What goes into one slab."""

    size: int = 0
    entries: list[Entry] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)

    def pieces_within(self, low: int, high: int, address: int) -> list[Piece]:
        """The pieces that fill bytes LOW to HIGH of a slab at ADDRESS."""
        spans = ((p, max(p[3], low), min(p[3] + p[2], high)) for p in self.pieces)
        return [(p[0], p[1] + a - p[3], b - a, address + a) for p, a, b in spans if a < b]


def _rows(entry: Entry) -> tuple[Entry, list[Piece]]:
    """What is left of ENTRY after its cut, and a piece for each of its ranges."""
    assert entry.cut
    dim, start, stop = entry.cut
    count = math.prod(entry.shape[:dim])
    pitch = entry.size // count
    step = pitch // entry.shape[dim]
    length = (stop - start) * step
    shape = (*entry.shape[:dim], stop - start, *entry.shape[dim + 1 :])
    pieces = [(entry.number, i * pitch + start * step, length, i * length) for i in range(count)]
    return entry._replace(shape=shape, size=count * length, cut=None), pieces


def plan(entries: Iterable[Entry], cut_by_rows: bool, limit: int = SLAB_SIZE) -> list[Batch]:
    """Batches of at most LIMIT bytes, or of one larger tensor.

    Neighbours share a piece, so a whole checkpoint takes one piece a slab.
    """
    batch = Batch()
    batches = [batch]
    shift = None  # from the slab to the layout, if the last piece is a window that can grow
    for entry in entries:
        rows = None
        if cut_by_rows and entry.cut:
            entry, rows = _rows(entry)
        size = entry.size
        at = batch.size + -batch.size % ALIGNMENT
        if at and at + size > limit:
            batch, at, shift = Batch(), 0, None
            batches.append(batch)
        batch.entries.append(entry)
        batch.places.append(at)
        if not size:
            continue
        batch.size = at + size
        if rows:
            batch.pieces += [(number, offset, n, at + to) for number, offset, n, to in rows]
            shift = None
        elif entry.offset - at == shift:
            _, offset, _, to = batch.pieces[-1]
            batch.pieces[-1] = (LAYOUT, offset, at + size - to, to)
        else:
            batch.pieces.append((LAYOUT, entry.offset, size, at))
            shift = entry.offset - at
    return batches if batch.entries else []
