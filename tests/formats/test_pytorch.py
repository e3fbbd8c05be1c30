"""PyTorch checkpoints, against torch.load."""

import argparse
import collections
import json
import os
import pickle
import random
import struct
import subprocess
import zipfile

import pytest

torch = pytest.importorskip("torch")
import numpy as np  # noqa: E402
from oracles import assert_reads_anywhere, assert_same_floats, load_npy, refusal, tensor_files  # noqa: E402
from rawfiles import (  # noqa: E402
    FOUR_FLOATS,
    py_call,
    py_dict,
    py_int,
    py_storage,
    py_string,
    py_tensor,
    py_tuple,
    rezip,
    write_torch_zip,
)

CLASSIC = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint8: "U8", torch.bool: "BOOL", torch.complex64: "C64", torch.complex128: "C128",
}  # fmt: skip
NEWER = {
    torch.uint16: "U16", torch.uint32: "U32", torch.uint64: "U64",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.float8_e8m0fnu: "F8_E8M0",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ", torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
}  # fmt: skip
pytestmark = pytest.mark.filterwarnings("ignore")


def described(tensors):
    def data(tensor):
        dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
        return dense.reshape(-1).view(torch.uint8).numpy().tobytes() if dense.numel() else b""

    return {n: ((CLASSIC | NEWER)[t.dtype], list(t.shape), data(t)) for n, t in tensors.items()}


def random_views(dtypes, seed=0):
    """Views with any offset and strides, five to a storage."""
    rng = random.Random(seed)
    views = {"scalar": torch.tensor(3.0), "empty": torch.zeros(2, 0).t()}
    for dtype, name in dtypes.items():
        raw = torch.frombuffer(bytearray(rng.randbytes(2000 * dtype.itemsize)), dtype=torch.uint8)
        base = views[name] = (raw & 1 if dtype == torch.bool else raw).view(dtype)
        for i in range(4):
            shape = [rng.randint(1, 5) for _ in range(rng.randint(1, 5))]
            strides = [rng.choice([0, 1, 2, 5, 25, 60]) for _ in shape]
            views[f"{name}.{i}"] = base.as_strided(shape, strides, rng.randrange(100))
    return views


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_views_of_every_dtype_are_served_as_torch_loads_them(source, mount, protocol):
    views = random_views(CLASSIC | NEWER, protocol)
    torch.save(views, source / "zip.pt", pickle_protocol=protocol)
    old = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": False}
    torch.save(random_views(CLASSIC, protocol), source / "legacy.pt", **old)
    rezip(source / "zip.pt", source / "deflated.pt")
    mounted = mount(source)
    for file in os.listdir(source):
        loaded = torch.load(source / file, weights_only=False)
        assert tensor_files(mounted, file) == described(loaded), file
        for name, tensor in loaded.items():
            if name.startswith(("BF16", "F8")):
                assert_same_floats(load_npy(mounted, file, name), tensor.float().numpy())


def test_a_big_endian_strided_deflated_bf16_tensor_widens_at_any_offset(source, mount, tmp_path):
    def to_big_endian(record, data):
        if record.startswith("data/"):
            return np.frombuffer(data, np.uint16).byteswap().tobytes()
        return b"big" if record == "byteorder" else data

    tensor = torch.randn(700, 1500, generator=torch.manual_seed(0)).bfloat16().t()[3:, ::2]
    torch.save({"w": tensor}, tmp_path / "little.pt")
    rezip(tmp_path / "little.pt", source / "big.pt", change=to_big_endian)
    assert torch.equal(torch.load(source / "big.pt")["w"], tensor)
    path = mount(source) / "npy/big.pt/w.npy"
    assert_reads_anywhere(path, path.read_bytes()[:4096] + tensor.float().numpy().tobytes())


def test_the_conj_and_neg_flags_change_the_values(source, mount):
    z = torch.randn(3, 4, dtype=torch.complex64, generator=torch.manual_seed(0))
    flagged = {"conj": z.conj(), "imag": z.clone().conj().imag, "neg": z._neg_view().t()}
    flagged |= {"both": z.conj()._neg_view(), "int": torch.arange(-300, 300)._neg_view()}
    torch.save(flagged, source / "m.pt")
    assert tensor_files(mount(source), "m.pt") == described(torch.load(source / "m.pt"))


def test_packed_and_unknown_dtypes_are_served(source, mount):
    raw = torch.arange(8, dtype=torch.uint8).reshape(2, 4)
    odd = {"f4": torch.float4_e2m1fn_x2, "c32": torch.complex32}
    torch.save({name: raw.clone().view(dtype) for name, dtype in odd.items()}, source / "m.pt")
    storage = py_storage(count=16, kind="UntypedStorage")
    future = py_tensor(storage=storage, call="_rebuild_tensor_v3", more=[b"ctorch\nposit32\n"])
    write_torch_zip(source / "future.pt", future)
    mounted = mount(source)
    assert tensor_files(mounted, "m.pt") == {
        "f4": ("F4", [2, 8], bytes(range(8))),
        "c32": ("complex32", [2, 1], bytes(range(8))),
    }
    assert tensor_files(mounted, "future.pt") == {"tensor": ("posit32", [4], FOUR_FLOATS)}


class Subclass(torch.Tensor):
    pass


class ForeignList(list):
    pass


def test_tensors_are_found_among_foreign_objects_and_named_by_their_path(source, mount):
    t = torch.arange(3.0)
    noted = torch.nn.Parameter(t + 1)
    noted.note = "has state"
    cycle = {"t": t}
    cycle["again"] = cycle
    checkpoint = {
        "epoch": 3,
        "name": "run",
        "args": argparse.Namespace(lr=0.1, mean=t, big=2**80, seen={1, 2}),
        "numpy": [np.float32(1), np.dtype("f4")],
        "default": collections.defaultdict(list, {7: ForeignList([None, t])}),
        "kinds": (torch.nn.Parameter(t), noted, t.as_subclass(Subclass)),
        "cycle": cycle,
    }
    torch.save(checkpoint, source / "m.ckpt")
    mounted = mount(source)
    names = ["args.mean", "default.7.1", "kinds.0", "kinds.2", "cycle.t"]
    assert tensor_files(mounted, "m.ckpt") == described(
        dict.fromkeys(names, t) | {"kinds.1": noted}
    )
    assert mounted.meta("m.ckpt")["metadata"] == {"epoch": 3, "name": "run"}


def test_a_bare_tensor_is_called_tensor_and_a_whole_module_is_named_like_its_state(source, mount):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    torch.save(module, source / "zip.pt")
    torch.save(module, source / "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save(torch.ones(2), source / "bare.pt")
    mounted = mount(source)
    for file in ["zip.pt", "legacy.pt"]:
        assert tensor_files(mounted, file) == described(module.state_dict())
    assert list(tensor_files(mounted, "bare.pt")) == ["tensor"]


def test_joined_names_that_collide_are_all_kept_and_the_real_one_wins(source, mount):
    one, two, three, four = (torch.tensor([n], dtype=torch.uint8) for n in range(1, 5))
    torch.save({"a": {"b": one}, "a.b": two, 1: three, "1": four}, source / "m.pt")
    served = {name: data for name, (_, _, data) in tensor_files(mount(source), "m.pt").items()}
    assert (served.pop("a.b"), served.pop("1")) == (b"\2", b"\4")
    assert {name[:-16]: data for name, data in served.items()} == {"a.b~": b"\1", "1~": b"\3"}


def test_a_python_2_file_with_a_list_of_pairs_and_a_storage_view_is_served(source, mount):
    view = py_tuple(py_string("part"), py_int(1), py_int(3))
    tensor = py_tensor([2], [1], 1, py_storage(view=view), "_rebuild_tensor")
    body = py_call("collections", "OrderedDict", b"](](U\x01w" + tensor + b"ee")
    head = [0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}]
    pickles = [pickle.dumps(value, 2) for value in head] + [b"\x80\x02" + body + b"."]
    data = pickle.dumps(["0"], 2) + struct.pack("<q", 4) + FOUR_FLOATS
    (source / "m.pth").write_bytes(b"".join(pickles) + data)
    assert tensor_files(mount(source), "m.pth") == {"w": ("F32", [2], FOUR_FLOATS[8:])}


def test_shards_with_an_index_are_one_checkpoint(source, mount):
    tensors = {f"t{i}": torch.full((2, 3), i).t() for i in range(2)}
    files = {name: f"pytorch_model-0000{i + 1}-of-00002.bin" for i, name in enumerate(tensors)}
    for name, file in files.items():
        torch.save({name: tensors[name]}, source / file)
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (source / "tokens.bin").write_bytes(pickle.dumps([1, 2, 3], 2))
    mounted = mount(source)
    assert os.listdir(mounted / "tensors") == ["pytorch_model.bin"]
    assert tensor_files(mounted, "pytorch_model.bin") == described(tensors)


def test_a_sparse_zip_over_4_gib_is_served_to_its_last_byte(source, mount):
    """skip_data leaves holes and CRCs of 0; the bytes that are looked at are written afterwards."""
    path = source / "m.pt"
    with torch.serialization.skip_data():
        torch.save(
            {"big": torch.empty(2**32 + 99, dtype=torch.uint8), "after": torch.empty(4)}, path
        )
    reader = torch._C.PyTorchFileReader(str(path))
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"end", reader.get_record_offset("data/0") + 2**32 + 96)
        os.pwrite(file.fileno(), FOUR_FLOATS, reader.get_record_offset("data/1"))
    loaded = torch.load(path, mmap=True)
    mounted = mount(source)
    assert load_npy(mounted, "m.pt", "after").tolist() == loaded["after"].tolist() == [1, 2, 3, 4]
    with (mounted / "tensors/m.pt/big").open("rb") as file:
        file.seek(2**32)
        assert file.read() == loaded["big"][2**32 :].numpy().tobytes() == bytes(96) + b"end"


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_would_create_a_file_creates_nothing(source, mount, tmp_path, zipped):
    marker = tmp_path / "created"
    tensors = {"w": torch.arange(4.0)}
    torch.save(
        {"trap": Trap(marker)} | tensors, source / "m.pt", _use_new_zipfile_serialization=zipped
    )
    mounted = mount(source)
    assert tensor_files(mounted, "m.pt") == described(tensors)
    assert (mounted / "aligned/m.safetensors").read_bytes().endswith(tensors["w"].numpy().tobytes())
    assert not marker.exists()
    torch.load(source / "m.pt", weights_only=False)["trap"].close()
    assert marker.exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_truncated_file_is_named_as_such(source, weightfsctl, zipped):
    path = source / "m.pt"
    torch.save({"w": torch.ones(1000)}, path, _use_new_zipfile_serialization=zipped)
    for size in [path.stat().st_size - 1, 3000, 200]:
        os.truncate(path, size)
        message = refusal(weightfsctl, path)
        assert "truncated" in message
        assert str(size) in message


def doubling(leaf, levels):
    return leaf + b"2\x86" * levels


REFUSED = {
    "tensor w: its storage, offset, shape or strides are damaged": lambda: py_dict(
        w=py_call("torch._utils", "_rebuild_qtensor", py_storage(kind="QInt8Storage"))
    ),
    "tensor w: its storage 9 is missing": lambda: py_dict(w=py_tensor(storage=py_storage("9"))),
    "tensor w: it needs 5 elements of storage 0": lambda: py_dict(w=py_tensor(offset=1)),
    "strides are damaged": lambda: py_tensor([2], [-1], 1),
    "strides overflow": lambda: py_tensor([5], [2**62]),
    "more dimensions than the limit": lambda: py_tensor([1] * 33, [1] * 33),
    "strides expand the checkpoint by more than the limit": lambda: py_tensor([2**40], [0]),
    "the stack is empty": lambda: b"R",
    "never stored": lambda: b"h\x07",
    "nests deeper than the limit": lambda: b"N" + b"\x85" * 100000,
    "the pickle expands past the limit of 512": lambda: b"]" * 60_000_000,
    "it numbers a value past the limit": lambda: b"Nr\x00\x00\x00\x04",
    "more instructions than the limit": lambda: b"N0" * 33_000_000,
    "more tensors than the limit": lambda: doubling(py_tensor(), 22),
    "names expand past the limit": lambda: doubling(py_tensor(), 100),
    "of 32000000 values": lambda: doubling(b"(" + b"N" * 10000 + py_tensor() + b"t", 40),
}


@pytest.mark.parametrize("cause", REFUSED)
@pytest.mark.parametrize(
    "limit",
    ["unlimited", pytest.param(2**30, marks=pytest.mark.unsanitized("it maps terabytes"))],
)
def test_a_bad_pickle_is_refused_with_its_cause_in_1_gib(source, build, cause, limit):
    path = write_torch_zip(source / "m.pt", REFUSED[cause](), compression=zipfile.ZIP_DEFLATED)
    command = ["prlimit", f"--as={limit}", build / "src/ctl/weightfsctl", "ls", path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "m.pt" in result.stderr
    assert cause in result.stderr


def test_a_repeated_subtree_without_tensors_is_walked_once(source, mount):
    write_torch_zip(source / "m.pt", py_dict(laughs=doubling(b"N", 100), w=py_tensor()))
    assert tensor_files(mount(source), "m.pt") == {"w": ("F32", [4], FOUR_FLOATS)}
