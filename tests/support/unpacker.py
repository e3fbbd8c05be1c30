"""A decoder for X.packed that follows weightfs(5), and shares nothing with the real one."""

import itertools
import json
import struct
import zlib

import numpy as np
import xxhash

BLOCK = 65536


def head_of(packed):
    """The size of the original, the salt, and where the offsets start."""
    magic, version, size, inverted = struct.unpack_from("<8s3Q", packed)
    assert (magic, size + inverted) == (b"WFSPACKD", 2**64 - 1)
    if version == 1:
        return size, 0, 32
    flags, digest, crc = struct.unpack_from("<Q32sQ", packed, 32)
    assert (version, flags, crc) == (2, 0, zlib.crc32(packed[:72]))
    return size, int.from_bytes(digest[:8], "little"), 80


def offsets_of(packed):
    size, _, table = head_of(packed)
    offsets = struct.unpack_from(f"<{-(-size // BLOCK) + 1}Q", packed, table)
    assert offsets[-1] == len(packed)
    return size, offsets


def kinds_of(packed):
    """The (width, spare, lead) of each block."""
    return [tuple(packed[at + 16 : at + 19]) for at in offsets_of(packed)[1][:-1]]


def sums_of(block, number, salt):
    words = np.frombuffer(block, "<u4", offset=16).astype(np.uint64)
    weighted = words @ np.arange(1, len(words) + 1, dtype=np.uint64)
    return struct.pack("<2Q", (salt + number + 1 + int(words.sum())) % 2**64, weighted)


def unpack_block(block, number, salt, length):
    assert block[:16] == sums_of(block, number, salt)
    width, spare, lead = block[16:19]
    if not width:
        return block[32 : 32 + length]
    count = (length - lead) // width // 32 * 32
    sizes = [32, count * (width - 1), count // 8 * (3 + spare), length - count * width]
    head, lows, planes, loose, escapes = np.split(np.frombuffer(block, np.uint8), np.cumsum(sizes))
    bits = np.unpackbits(planes, bitorder="little").reshape(3 + spare, count)
    codes = bits[0] | bits[1] << 1 | bits[2] << 2
    tops = head[24:][codes]
    tops[codes == 7] = escapes[: np.sum(codes == 7)]
    for bit in range(spare):
        tops |= bits[3 + bit] << bit
    turned = np.stack([*lows.reshape(width - 1, count), tops], 1).view(f"<u{width}")
    elements = turned >> 1 | turned << (8 * width - 1)
    return loose[:lead].tobytes() + elements.tobytes() + loose[lead:].tobytes()


def unpack(packed):
    size, offsets = offsets_of(packed)
    salt = head_of(packed)[1]
    return b"".join(
        unpack_block(packed[start : offsets[n + 1]], n, salt, min(BLOCK, size - n * BLOCK))
        for n, start in enumerate(offsets[:-1])
    )


def apply_changes(block, number, salt, base):
    assert block[:16] == sums_of(block, number, salt)
    marker, width, zeros, length, tag = struct.unpack_from("<BBHIQ", block, 16)
    assert tag == xxhash.xxh3_64_intdigest(base)
    assert (marker, zeros, len(block)) == (128, 0, 32 + -(-length // 8) * 8)
    changes = iter(block[32 : 32 + length])
    result, at = bytearray(base), 0
    for gap in changes:
        at += gap * width
        if gap != 255:
            result[at : at + width] = bytes(itertools.islice(changes, width))
            at += width
    return result


def blocks_of_difference(packed):
    """The salt, and for each block its segment's start, its place there, its length and itself."""
    magic, version, size, _, flags, salt, _, crc, count = struct.unpack_from("<8s5Q24s2Q", packed)
    assert (magic, version, flags, crc) == (b"WFSPACKD", 2, 1, zlib.crc32(packed[:72]))
    *segments, crc = struct.unpack_from(f"<{count + 1}Q", packed, 88)
    assert crc == zlib.crc32(packed[80 : 88 + 8 * count])
    sizes = [segment % 2**63 for segment in segments]
    assert sum(sizes) == size
    places = [
        (end - size, at, min(BLOCK, size - at))
        for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)
        for at in range(0, size, BLOCK)
    ]
    offsets = struct.unpack_from(f"<{len(places) + 1}Q", packed, 96 + 8 * count)
    assert offsets[-1] == len(packed)
    blocks = (packed[start:end] for start, end in itertools.pairwise(offsets))
    return salt + (crc << 32), [(*p, b) for p, b in zip(places, blocks, strict=True)]


def unpack_difference(packed, base):
    """BASE has the bytes of each tensor, by name. Its tags are not verified."""
    salt, blocks = blocks_of_difference(packed)
    original = bytearray()
    for number, (start, at, length, block) in enumerate(blocks):
        if block[16] != 128:
            original += unpack_block(block, number, salt, length)
            continue
        data = 8 + int.from_bytes(original[:8], "little")
        (name,) = (
            name
            for name, entry in json.loads(original[8:data]).items()
            if name != "__metadata__"
            and entry["data_offsets"][0] == start - data < entry["data_offsets"][1]
        )
        original += apply_changes(block, number, salt, base[name][at : at + length])
    return bytes(original)


def as_version_1(packed):
    size, offsets = offsets_of(packed)
    blocks = (packed[start:end] for start, end in itertools.pairwise(offsets))
    shorter = [offset - head_of(packed)[2] + 32 for offset in offsets]
    head = struct.pack(f"<8s{3 + len(offsets)}Q", b"WFSPACKD", 1, size, 2**64 - 1 - size, *shorter)
    return head + b"".join(sums_of(block, n, 0) + block[16:] for n, block in enumerate(blocks))
