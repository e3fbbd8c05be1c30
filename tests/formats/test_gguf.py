"""GGUF, and dequantising, against the gguf package."""

import json
import os
import struct
import subprocess
import sys

import pytest

gguf = pytest.importorskip("gguf")
import numpy as np  # noqa: E402
from oracles import assert_reads_anywhere, load_npy, refusal, tensor_files  # noqa: E402
from rawfiles import ARRAY, gguf_count, gguf_file, gguf_header, gguf_pair  # noqa: E402

Type = gguf.GGMLQuantizationType
DECODED = [kind.name for kind in gguf.quants._type_traits]


def random_blocks(name, rows=3, blocks=2):
    size = gguf.GGML_QUANT_SIZES[Type[name]][1]
    return np.random.default_rng(Type[name].value).integers(0, 256, (rows, blocks * size), np.uint8)


def write(path, tensors, prepare=None, **options):
    """TENSORS maps each name to an array, or to (the name of a type, its bytes)."""
    writer = gguf.GGUFWriter(path, "test", **options)
    if prepare:
        prepare(writer)
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=kind and Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_back(*paths):
    return {
        t.name: (t.tensor_type.name, t.shape.tolist()[::-1], t.data.tobytes())
        for path in paths
        for t in gguf.GGUFReader(path).tensors
    }


@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_every_type_is_served_as_gguf_reads_it(source, mount, alignment):
    # The gguf package has the size of Q8_1 wrong.
    tensors = {t.name: (t.name, random_blocks(t.name)) for t in Type if t != Type.Q8_1}
    tensors["n" * 127] = np.arange(48, dtype=np.float32).reshape(2, 1, 3, 2, 4)
    path = write(source / "m.gguf", tensors, lambda w: w.add_custom_alignment(alignment))
    assert tensor_files(mount(source), "m.gguf") == read_back(path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_blocks_dequantise_to_the_bits_that_gguf_gives_at_any_offset(source, mount):
    tensors = {
        n: (n, random_blocks(n, 64, 8 if gguf.GGML_QUANT_SIZES[Type[n]][0] == 256 else 200))
        for n in DECODED
    }
    write(source / "m.gguf", tensors)
    mounted = mount(source)
    for name, (_, blocks) in tensors.items():
        expected = gguf.dequantize(blocks, Type[name])
        path = mounted / f"npy/m.gguf/{name}.npy"
        actual = np.load(path)
        assert actual.dtype == np.float32
        np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32), name)
        assert_reads_anywhere(path, path.read_bytes()[:4096] + expected.tobytes())


def test_a_type_without_a_decoder_is_absent_from_npy_with_a_warning(source, mount):
    write(source / "m.gguf", {n: (n, random_blocks(n)) for n in ["Q8_K", "Q8_0"]})
    mounted = mount(source)
    assert os.listdir(mounted / "npy/m.gguf") == ["Q8_0.npy"]
    assert not (mounted / "npy/m.gguf/Q8_K.npy").exists()
    assert "Q8_K has no decoder" in mounted.meta("m.gguf")["warnings"][0]


def test_a_big_endian_file_is_served_like_its_little_endian_original(source, mount):
    names = ["F32", "F16", "BF16", "Q4_0", "Q8_0", "Q4_K", "Q6_K", "MXFP4"]
    for file in ["little.gguf", "big.gguf"]:
        write(source / file, {n: (n, random_blocks(n)) for n in names})
    convert = [sys.executable, "-m", "gguf.scripts.gguf_convert_endian", source / "big.gguf", "big"]
    subprocess.run(convert, input=b"YES\n", check=True, capture_output=True)
    assert (source / "big.gguf").read_bytes()[4:8] == b"\0\0\0\3"
    mounted = mount(source)
    assert tensor_files(mounted, "big.gguf") == read_back(source / "little.gguf")
    for name in names:
        big, little = (load_npy(mounted, f"{order}.gguf", name) for order in ["big", "little"])
        assert big.tobytes() == little.tobytes()


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_metadata_of_every_type_is_in_meta(source, mount, order):
    values = {
        "uint8": 255, "int8": -128, "uint16": 65535, "int16": -2, "uint32": 2**32 - 1,
        "int32": -(2**31), "uint64": 2**64 - 1, "int64": -(2**63), "float32": 0.1,
        "float64": 1 / 3, "bool": True, "string": 'é\x1b"\n', "array": [["a", "b"], ["c"]],
    }  # fmt: skip

    def prepare(writer):
        for kind, value in values.items():
            getattr(writer, f"add_{kind}")(kind, value)
        writer.add_float32("nan", float("nan"))

    write(source / "m.gguf", {}, prepare, endianess=order)
    meta = mount(source).meta("m.gguf")
    assert meta["format"] == "gguf"
    assert meta["metadata"] == values | {"general.architecture": "test", "nan": "NaN"}


def write_splits(directory):
    tensors = {f"t{i}": np.full(5, i, np.float32) for i in range(5)}
    write(directory / "m.gguf", tensors, split_max_tensors=2, small_first_shard=True)
    return sorted(directory.iterdir())


def test_splits_are_one_checkpoint_and_the_first_may_be_empty(source, mount):
    splits = write_splits(source)
    mounted = mount(source)
    assert len(splits) == 4
    assert os.listdir(mounted / "tensors") == ["m.gguf"]
    assert tensor_files(mounted, "m.gguf") == read_back(*splits[1:])


def test_a_split_that_is_missing_renamed_or_out_of_place_is_named(source, weightfsctl):
    splits = write_splits(source)
    alone = source / "alone.gguf"
    alone.write_bytes(splits[1].read_bytes())
    assert "one of 4 splits" in refusal(weightfsctl, alone)
    splits[2].write_bytes(splits[1].read_bytes())
    assert "split 3, but it is split 2" in refusal(weightfsctl, splits[2])
    splits[2].unlink()
    assert (
        f"{splits[2].name}: this shard is missing" in weightfsctl("ls", splits[0], status=1).stderr
    )


def test_version_2_repeated_keys_and_a_file_that_ends_with_its_header_are_served(source, mount):
    pairs = [gguf_count("key", 1), gguf_count("key", 2)]
    (source / "m.gguf").write_bytes(gguf_header(pairs=pairs, version=2))
    meta = mount(source).meta("m.gguf")
    assert (meta["error"], meta["metadata"], meta["tensors"]) == (None, {"key": 1}, [])
    assert "repeated" in meta["warnings"][0]


def test_unknown_types_and_ids_that_a_fork_reuses_are_raw_bytes(source, mount):
    data = bytes(range(256))
    table = [("new", [64], 200, 0), ("fork", [128], 41, 64), ("plain", [8], 0, 192)]
    (source / "m.gguf").write_bytes(gguf_file(table, data=data[:224]))
    mounted = mount(source)
    assert tensor_files(mounted, "m.gguf") == {
        "new": ("GGML_TYPE_200", [64], data[:64]),
        "fork": ("GGML_TYPE_41", [128], data[64:192]),
        "plain": ("F32", [8], data[192:224]),
    }
    assert "GGML_TYPE_41 is unknown" in json.dumps(mounted.meta("m.gguf")["warnings"])


def array_of(kind, count):
    return struct.pack("<IQ", kind, count)


REFUSED = {
    "version 1 is unsupported": gguf_file(version=1),
    "truncated: 128 bytes expected, but it has 74": gguf_file([("a", [16], 0, 0)], data=bytes(10)),
    "tensor a: it overlaps tensor b": gguf_file(
        [("a", [16], 0, 0), ("b", [8], 0, 32)], data=bytes(64)
    ),
    "the name a appears twice": gguf_file([("a", [8], 0, 0), ("a", [8], 0, 32)], data=bytes(64)),
    "tensor a: its shape overflows": gguf_file([("a", [2**40, 2**40], 0, 0)]),
    "tensor a: its offset overflows": gguf_file([("a", [1], 0, 2**64 - 2)]),
    "tensor a: its rows are not whole Q8_0 blocks": gguf_file(
        [("a", [16, 2], 8, 0)], data=bytes(34)
    ),
    "more dimensions than the limit": gguf_file([("a", [1] * 33, 0, 0)], data=bytes(4)),
    "general.alignment cannot be 0": gguf_file(pairs=[gguf_count("general.alignment", 0)]),
    "the type 13 is unknown": gguf_file(pairs=[gguf_pair("k", 13, b"")]),
    "more tensors than the limit": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    "more metadata keys than the limit": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60),
    "more values in arrays than the limit": gguf_file(
        pairs=[gguf_pair("k", ARRAY, array_of(0, 2**63))]
    ),
    "more bytes of floats than the limit": gguf_file(
        pairs=[gguf_pair("k", ARRAY, array_of(12, 600000) + bytes(4800000))]
    ),
    "nest deeper than the limit": gguf_file(pairs=[gguf_pair("k", ARRAY, array_of(ARRAY, 1) * 99)]),
    "over the limit of 65535": b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**62),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_is_refused_with_its_cause(source, weightfsctl, cause):
    (source / "m.gguf").write_bytes(REFUSED[cause])
    assert cause in refusal(weightfsctl, source / "m.gguf")
