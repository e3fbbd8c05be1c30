"""publish: sharing the tensors that a program makes from a checkpoint."""

import hashlib
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from .. import _native
from .._load.checkpoint import Checkpoint, Path
from .._load.frameworks import Slab, Torch, device_name, uncollected

if TYPE_CHECKING:
    from .pickling import Block

ALIGNMENT = 512  # as torch's own allocator has
# Bytes that are copied before the memory that they came from goes back to the driver.
FREED_TOGETHER = 64 << 20


class Unshareable(ValueError):
    """The model cannot be published; the message says why."""


class Claim:
    """The copy of CHECKPOINT on DEVICE under KEY, or else the duty to build it.

    LABEL is for `status`. Leaving the `with` block without having published passes the duty on.
    WAITING is called while another process builds, and may raise.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        label: str,
        key: str,
        device: object,
        waiting: Callable[[int, int], None] = lambda *_: None,
    ) -> None:
        self._framework = Torch(device_name(device), None)
        self._location = checkpoint.location
        whole = repr((_native.VERSION, key)).encode()
        shown = label.encode(errors="replace")[:160].decode(errors="ignore").replace("\0", " ")
        name = f"{shown} {hashlib.sha256(whole).hexdigest()}"
        self.slab = Slab(*_native.attach(checkpoint.handle, self._framework.device, waiting, name))
        self.note, self.size = _native.note(self.slab.owner)

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *exception: object) -> None:
        _native.publish(self.slab.owner, None)

    @property
    def is_published(self) -> bool:
        return self.note is not None

    @property
    def addresses(self) -> range:
        return range(self.slab.address, self.slab.address + self.size)

    @property
    def forms(self) -> list[str]:
        """What the publisher said of the model that it loaded."""
        forms: list[str] = pickle.loads(self.note or b"")[2]
        return forms

    def refusal(self, why: object) -> Unshareable:
        return Unshareable(f"{self._location}: it cannot be shared: {why}")

    def _move(self, block: "Block", at: int) -> None:
        """Its tensors go with it, so that whoever else has them does not keep the old memory."""
        from .pickling import bytes_of, move_into

        there = self._framework.bytes_at(self.slab, at, block.size)
        there.copy_(bytes_of(block.tensors[0].untyped_storage()))
        for tensor in block.tensors:
            move_into(tensor, there.untyped_storage(), int(tensor.storage_offset()))

    def fill(self, sizes: list[int], move: Callable[[int, int], None]) -> list[int]:
        """Grows the copy by each of SIZES, and calls MOVE(index, place). Returns the places."""
        import torch

        total = sum(size + -size % ALIGNMENT for size in sizes) or 1
        places, end, freed = [], 0, -FREED_TOGETHER
        for index, size in enumerate(sizes):
            if self._framework.on_gpu and end - freed >= FREED_TOGETHER:
                torch.cuda.empty_cache()
                freed = end
            places.append(end)
            end += size + -size % ALIGNMENT
            self.slab = Slab(self.slab.owner, _native.grow(self.slab.owner, end or 1, total))
            self.size = _native.note(self.slab.owner)[1]
            move(index, places[-1])
        _native.grow(self.slab.owner, total, total)
        if self._framework.on_gpu:
            torch.cuda.empty_cache()
        return places

    def finish(self, note: bytes) -> None:
        """Publishes the copy that has been filled."""
        _native.publish(self.slab.owner, note)
        self.note, self.size = _native.note(self.slab.owner)

    def publish(
        self,
        value: Any,
        weights: list[Any],
        written: Iterable[Any] = (),
        known: Mapping[int, tuple[Any, ...]] | None = None,
        forms: Iterable[str] = (),
    ) -> None:
        """Publishes VALUE, whose tensors move into the copy.

        Each process will get its own clone of those that are not among WEIGHTS or inside them, or
        that share a storage with WRITTEN. KNOWN names the objects that each has of its own, by id.
        """
        from .pickling import Packer

        packer = Packer(self._framework.device, known or {})
        try:
            packer.dump(weights)
            shared = len(packer.blocks)
            packer.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise self.refusal(error) from error
        private = {id(tensor) for tensor in written}
        blocks = packer.blocks.values()
        is_cloned = [
            block.number >= shared or any(id(tensor) in private for tensor in block.tensors)
            for block in blocks
        ]
        # In the order of addresses, torch's segments empty soon.
        ordered = [block for _, block in sorted(packer.blocks.items())]
        filled = self.fill([b.size for b in ordered], lambda i, at: self._move(ordered[i], at))
        places = {block.number: at for block, at in zip(ordered, filled, strict=True)}
        records = [(places[b.number], b.size, is_cloned[b.number]) for b in blocks]
        self.finish(pickle.dumps((records, packer.file.getvalue(), list(forms))))

    def read(self, find: Callable[[Any], Any] | None = None) -> Any:
        """The published value. FIND turns the name of a known object into this process's own."""
        from .pickling import Unpacker

        records, data, _ = pickle.loads(self.note or b"")
        storages = []
        with uncollected():
            for at, size, is_cloned in records:
                block = self._framework.bytes_at(self.slab, at, size)
                storages.append((block.clone() if is_cloned else block).untyped_storage())
            unpacker = Unpacker(data, self._framework.device, storages, find)
            unpacker.load()
            return unpacker.load()


def publish(
    path: Path, key: str, build: Callable[[], Mapping[str, Any]], device: object = "cpu"
) -> dict[str, Any]:
    """The torch tensors that BUILD makes from the checkpoint at PATH, shared as `attach`'s are.

    One process calls BUILD, and the others wait for its result. They are built again if the
    checkpoint changes, or after an eviction. Ties and strides survive.

    Args:
        path: The checkpoint, as for `load`.
        key: Text that covers everything else on which the tensors depend.
        build: Returns tensors on `device`, by name. They become parts of the copy.
        device: As for `load`.
    """
    import torch

    where = torch.device(Torch(device_name(device), None).device)
    with Claim(Checkpoint(path), key, key, where) as claim:
        if not claim.is_published:
            tensors = dict(build())
            for name, tensor in tensors.items():
                if not isinstance(tensor, torch.Tensor) or tensor.device != where:
                    raise ValueError(f"build gave {name!r}, which is no tensor on {where}")
            claim.publish(tensors, list(tensors.values()))
        published: dict[str, Any] = claim.read()
        return published
