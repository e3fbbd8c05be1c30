"""A decoder for X.packed that follows weightfs(5), and shares nothing with the real one."""

import struct

import numpy as np

BLOCK = 65536


def offsets_of(packed):
    magic, version, size, inverted = struct.unpack_from("<8s3Q", packed)
    assert (magic, version, size + inverted) == (b"WFSPACKD", 1, 2**64 - 1)
    offsets = struct.unpack_from(f"<{-(-size // BLOCK) + 1}Q", packed, 32)
    assert offsets[-1] == len(packed)
    return size, offsets


def kinds_of(packed):
    """The (width, spare, lead) of each block."""
    return [tuple(packed[at + 16 : at + 19]) for at in offsets_of(packed)[1][:-1]]


def unpack_block(block, number, length):
    words = np.frombuffer(block, "<u4", offset=16).astype(np.uint64)
    weighted = words @ np.arange(1, len(words) + 1, dtype=np.uint64)
    assert struct.unpack_from("<2Q", block) == (number + 1 + words.sum(), weighted)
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
    return b"".join(
        unpack_block(packed[start : offsets[n + 1]], n, min(BLOCK, size - n * BLOCK))
        for n, start in enumerate(offsets[:-1])
    )
