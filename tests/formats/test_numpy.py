"""NumPy's files as sources, and the npy view of every dtype."""

import io
import os
import struct
import zipfile

import pytest

ml_dtypes = pytest.importorskip("ml_dtypes")
import numpy as np  # noqa: E402
import stwriter  # noqa: E402
from oracles import (  # noqa: E402
    assert_reads_anywhere,
    assert_same_floats,
    load_npy,
    refusal,
    tensor_files,
)

DTYPES = {
    "b1": "BOOL", "u1": "U8", "i1": "I8", "u2": "U16", "i2": "I16", "u4": "U32", "i4": "I32",
    "u8": "U64", "i8": "I64", "f2": "F16", "f4": "F32", "f8": "F64", "c8": "C64", "c16": "C128",
}  # fmt: skip


def little(array):
    return array.astype(array.dtype.newbyteorder("<")).tobytes()


def arrays():
    rng = np.random.default_rng(0)
    made = {"scalar": np.array(2.5), "empty": np.zeros((3, 0, 2), np.int16, order="F")}
    for code in DTYPES:
        for endian, order in ["<C", "<F", ">C", ">F"]:
            shape = rng.integers(1, 6, rng.integers(1, 6))
            values = rng.uniform(0, 100, shape) * (1 + 2j if code[0] == "c" else 1)
            made[f"{code}{endian}{order}"] = values.astype(endian + code, order=order)
    return made


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_of_every_dtype_and_order_is_served_as_numpy_reads_it(source, mount, save):
    save(source / "m.npz", **arrays())
    mounted = mount(source)
    expected = dict(np.load(source / "m.npz"))
    assert tensor_files(mounted, "m.npz") == {
        name: (DTYPES[a.dtype.str[1:]], list(a.shape), little(a)) for name, a in expected.items()
    }
    for name, array in expected.items():
        viewed = load_npy(mounted, "m.npz", name)
        assert viewed.dtype == array.dtype.newbyteorder("<")
        np.testing.assert_array_equal(viewed, array)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_an_npy_of_each_version_holds_one_tensor_whose_data_moves_to_4096(source, mount, version):
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    with (source / "m.npy").open("wb") as file:
        np.lib.format.write_array(file, array, version)
    mounted = mount(source)
    assert tensor_files(mounted, "m.npy") == {"tensor": ("I32", [2, 3], array.tobytes())}
    mapped = np.load(mounted / "npy/m.npy/tensor.npy", mmap_mode="r")
    assert (mapped.offset, mapped.tolist()) == (4096, array.tolist())


def raw_npy(header, data=b""):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode() + data


def test_a_header_is_any_python_literal_and_data_need_not_be_aligned(source, mount):
    header = '{ "shape":(1L, 2L),"fortran_order" :False,\n u"descr": "<u2"}'
    (source / "m.npy").write_bytes(raw_npy(header, b"abcd"))
    assert tensor_files(mount(source), "m.npy") == {"tensor": ("U16", [1, 2], b"abcd")}


def test_opaque_bytes_strings_and_times_keep_numpys_own_dtype(source, mount):
    others = {
        "V2": np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3).T,
        "V1": np.arange(6).astype(ml_dtypes.float8_e4m3fn),
        "U3": np.array(["abc", "é"], ">U3"),
        "S2": np.array([b"ab"]),
        "M8[s]": np.array([1, 2], "M8[s]"),
    }
    np.savez(source / "m.npz", **others)
    mounted = mount(source)
    served = tensor_files(mounted, "m.npz")
    for name, array in np.load(source / "m.npz").items():
        assert served[name] == (name, list(array.shape), little(array))
        assert load_npy(mounted, "m.npz", name).tolist() == array.tolist()


def test_a_large_deflated_fortran_array_reads_at_any_offset(source, mount):
    array = np.random.default_rng(0).integers(0, 9, (1201, 3, 777)).astype(">i2", order="F")
    np.savez_compressed(source / "m.npz", f=array, c=np.ascontiguousarray(array))
    mounted = mount(source)
    for name in "fc":
        assert_reads_anywhere(mounted / "tensors/m.npz" / name, little(array))


def test_a_fortran_array_of_several_bands_is_served_whole(source, mount):
    array = np.arange(1999 * 3 * 1777, dtype=np.uint32).reshape(1999, 3, 1777)
    np.save(source / "m.npy", np.asfortranarray(array))
    assert np.array_equal(load_npy(mount(source), "m.npy", "tensor"), array)


WIDENED = {
    "BF16": ml_dtypes.bfloat16,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_value_of_every_narrow_float_widens_as_ml_dtypes_says(source, mount):
    every = {
        name: np.arange(256 ** np.dtype(t).itemsize, dtype=f"u{np.dtype(t).itemsize}").view(t)
        for name, t in WIDENED.items()
    }
    tensors = {name: stwriter.Tensor(name, a.shape, a.tobytes()) for name, a in every.items()}
    tensors["F4"] = stwriter.Tensor("F4", (512,), bytes(range(256)))
    tensors["F6"] = stwriter.tensor("F6_E2M3")
    nibbles = np.uint8([(byte & 15, byte >> 4) for byte in range(256)])
    every["F4"] = nibbles.ravel().view(ml_dtypes.float4_e2m1fn)
    stwriter.write(source / "m.safetensors", tensors)
    mounted = mount(source)
    assert sorted(os.listdir(mounted / "npy/m.safetensors")) == sorted(f"{n}.npy" for n in every)
    for name, array in every.items():
        assert_same_floats(load_npy(mounted, "m.safetensors", name), array.astype(np.float32))
    assert "F6_E2M3 has no decoder" in mounted.meta("m.safetensors")["warnings"][0]


def test_what_mlx_writes_is_served_as_mlx_reads_it(source, mount):
    mx = pytest.importorskip("mlx.core")
    mx.random.seed(0)
    kinds = {"a": mx.float32, "bb": mx.float16, "c": mx.int8, "d": mx.int32}
    tensors = {n: (mx.random.normal((3, 5)) * 20).astype(t) for n, t in kinds.items()}
    mx.save_safetensors(
        str(source / "m.safetensors"), tensors | {"e": tensors["a"].astype(mx.bfloat16)}
    )
    mx.save_gguf(str(source / "m.gguf"), tensors)
    mx.savez(str(source / "m.npz"), **tensors)
    mx.savez_compressed(str(source / "z.npz"), **tensors)
    mounted = mount(source)
    for file in os.listdir(source):
        for name, array in mx.load(str(source / file)).items():
            expected = np.array(array.astype(mx.float32) if name == "e" else array)
            np.testing.assert_array_equal(load_npy(mounted, file, name), expected, strict=True)


def saved(save, *arguments, **named):
    file = io.BytesIO()
    save(file, *arguments, **named)
    return file.getvalue()


def zipped(compression, data):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        archive.writestr("a.npy", data)
    return file.getvalue()


def overstated(archive):
    """Claims 4 GB for the one member, in the directory."""
    at = archive.index(b"PK\1\2") + 24
    return archive[:at] + struct.pack("<I", 4 * 10**9) + archive[at + 4 :]


def with_shape(shape):
    return raw_npy(f"{{'descr': '<f4', 'fortran_order': True, 'shape': {shape}}}", bytes(2048))


TEN = saved(np.save, np.zeros(10))
REFUSED = {
    "bytes expected, but it has 200; wait": saved(np.save, np.array([{}], dtype=object))[:200],
    "truncated: 208 bytes expected, but it has 200": TEN[:200],
    "tensor a: truncated: 208 bytes expected": zipped(zipfile.ZIP_DEFLATED, TEN[:200]),
    "truncated: a zip directory is expected": saved(np.savez, a=np.zeros(10))[:200],
    "compression method 14 is unsupported": zipped(zipfile.ZIP_LZMA, TEN),
    "cannot expand to 4000000000": overstated(zipped(zipfile.ZIP_DEFLATED, TEN)),
    "its header is damaged": raw_npy("__import__('os').getpid()"),
    "its shape overflows": with_shape((2**70, 2)),
    "more dimensions than the limit": with_shape((1,) * 40),
    "more dimensions out of order than the limit": with_shape((2,) * 9),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_is_refused_with_its_cause(source, weightfsctl, cause):
    (source / "m.npz").write_bytes(REFUSED[cause])
    assert cause in refusal(weightfsctl, source / "m.npz")


def test_damage_inside_a_deflated_member_is_an_error_and_not_wrong_bytes(source, weightfsctl):
    noise = np.random.default_rng(0).integers(0, 256, 100000, np.uint8)
    damaged = bytearray(saved(np.savez_compressed, a=noise))
    damaged[50000] ^= 1
    (source / "m.npz").write_bytes(damaged)
    assert "member a.npy: its data is damaged" in weightfsctl("check", source, status=1).stdout
