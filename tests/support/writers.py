"""Writes formats that no library of today writes, or that would take several processes."""

import hashlib
import io
import itertools
import json
import pickle
import struct
import tarfile

import torch
from torch.distributed.checkpoint import filesystem, metadata


def cut(shape, edges):
    """The (offsets, sizes) of the boxes between EDGES, which lists the inner ones of each axis."""
    spans = [
        itertools.pairwise([0, *inner, size]) for size, inner in zip(shape, edges, strict=True)
    ]
    return [([a for a, _ in box], [b - a for a, b in box]) for box in itertools.product(*spans)]


def write_distributed(directory, tensors, ranks=3, change=None):
    """TENSORS maps each name to a tensor and its boxes, which the ranks take in turn. CHANGE may
    alter the metadata before it is written."""
    directory.mkdir(parents=True, exist_ok=True)
    files = [io.BytesIO() for _ in range(ranks)]
    whole = metadata.Metadata({}, storage_data={})
    turns = itertools.cycle(range(ranks))
    for name, (tensor, boxes) in tensors.items():
        chunks = [metadata.ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes]
        properties = metadata.TensorProperties(tensor.dtype)
        whole.state_dict_metadata[name] = metadata.TensorStorageMetadata(
            properties, tensor.shape, chunks
        )
        for offsets, sizes in boxes:
            rank = next(turns)
            start = files[rank].tell()
            box = tuple(slice(a, a + n) for a, n in zip(offsets, sizes, strict=True))
            torch.save(tensor[box].clone(), files[rank])
            place = filesystem._StorageInfo(f"__{rank}_0.distcp", start, files[rank].tell() - start)
            whole.storage_data[metadata.MetadataIndex(name, offsets)] = place
    if change:
        change(whole)
    for rank, file in enumerate(files):
        (directory / f"__{rank}_0.distcp").write_bytes(file.getvalue())
    (directory / ".metadata").write_bytes(pickle.dumps(whole))
    return directory


def write_tar(path, storages, views, tensors, body):
    """torch's first format. STORAGES maps keys to arrays of float32, VIEWS are (key, of, offset,
    count), TENSORS maps keys to (storage, shape, strides, offset), and BODY is a bare pickle."""

    def dumps(value):
        return pickle.dumps(value, 2)

    members = {
        "sys_info": [dumps({"protocol_version": 1000, "little_endian": True})],
        "pickle": [b"\x80\x02", body, b"."],
        "tensors": [dumps(len(tensors))],
        "storages": [dumps(len(storages))],
    }
    for key, (storage, shape, strides, offset) in tensors.items():
        numbers = struct.pack(f"<i4x{2 * len(shape) + 1}q", len(shape), *shape, *strides, offset)
        members["tensors"] += [dumps((key, storage, torch.FloatTensor)), numbers]
    for key, array in storages.items():
        members["storages"] += [
            dumps((key, "cpu", torch.FloatStorage)),
            struct.pack("<q", array.size),
            array.tobytes(),
        ]
    members["storages"].append(dumps(views))
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as tar:
        for name, parts in members.items():
            member, data = tarfile.TarInfo(name), b"".join(parts)
            member.size, member.mtime = len(data), 0.5  # a fraction takes a header of PAX's
            tar.addfile(member, io.BytesIO(data))
    return path


def write_ollama(store, name, **layers):
    """NAME is "model/tag", and LAYERS maps each kind, such as model, to its bytes."""
    manifest = store / "manifests/registry.example/library" / name
    for directory in (store / "blobs", manifest.parent):
        directory.mkdir(parents=True, exist_ok=True)
    listed = []
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        (store / f"blobs/sha256-{digest}").write_bytes(data)
        listed.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        )
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}, indent=1))
    return manifest
