"""What pickles hold besides dense tensors, and the containers besides torch.save's."""

import argparse
import io
import json
import os
import pickle
import zipfile

import pytest

torch = pytest.importorskip("torch")
import ml_dtypes  # noqa: E402
import numpy as np  # noqa: E402
from oracles import assert_reads_anywhere, load_npy, refusal, tensor_files  # noqa: E402
from rawfiles import (  # noqa: E402
    FOUR_FLOATS,
    py_call,
    py_dict,
    py_storage,
    py_string,
    py_tensor,
    py_tuple,
    rezip,
    write_torch_zip,
)
from test_pytorch import CLASSIC, NEWER, described, random_views  # noqa: E402
from writers import write_tar  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
LEGACY = {"_use_new_zipfile_serialization": False}


def module():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).eval()


def warnings_of(mounted, checkpoint):
    return "\n".join(mounted.meta(checkpoint)["warnings"])


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_attributes_of_tensors_are_served_under_their_owners_names(source, mount, options):
    w, four, sub = (
        torch.ones(2),
        torch.nn.Parameter(torch.ones(3)),
        torch.ones(4).as_subclass(Subclass),
    )
    w.scale, sub.more, other = torch.rand(3), [None, torch.rand(1)], torch.rand(5)
    four.quant_state = argparse.Namespace(absmax=torch.rand(2), bits=4)
    w.scale.deeper = torch.rand(2)
    torch.save(
        {"w": w, "four": four, "sub": sub, "top": {"w": w, "w.scale": other}},
        source / "m.pt",
        **options,
    )
    mounted = mount(source)
    served = tensor_files(mounted, "m.pt")
    (clash,) = (name for name in served if "~" in name)
    assert served == described(
        {"w": w, "w.scale": w.scale, "w.scale.deeper": w.scale.deeper, "four": four, "sub": sub}
        | {"four.quant_state.absmax": four.quant_state.absmax, "sub.more.1": sub.more[1]}
        | {"top.w": w, "top.w.scale": other, clash: w.scale}
    )
    assert "left out" not in warnings_of(mounted, "m.pt")


def test_attributes_that_lead_from_each_tensor_to_all_others_are_not_multiplied(source, mount):
    """An optimizer that its parameters refer to, which no pickler of today can write itself."""
    count = 40
    each = py_call(
        "torch._utils",
        "_rebuild_parameter_with_state",
        py_tensor(),
        b"\x88",
        b"N",
        py_dict(all=b"h\x01"),
    )
    write_torch_zip(source / "m.pt", b"]q\x01(" + each * count + b"e")
    assert set(tensor_files(mount(source), "m.pt")) == {str(i) for i in range(count)}


def arrays():
    rng = np.random.default_rng(0)
    cube = rng.normal(size=(5, 30, 7)).astype(np.float32)
    kinds = ["?", "i1", "u2", ">i4", "i8", "f2", ">f8", "c8", "U3", "S2", "M8[ns]", "m8[25s]"]
    return {kind: rng.integers(0, 100, (3, 4)).astype(kind) for kind in kinds} | {
        "b": np.array([ord("b")], np.uint8),  # protocol 2 recalls the key as its bytes
        "c": cube, "fortran": np.asfortranarray(cube), "axes": cube.transpose(1, 0, 2),
        "sliced": cube[::2, 1:], "empty": np.zeros((0, 2)), "scalar": np.array(2.5),
        "large": rng.normal(size=(700, 1000)).astype(np.float32),
    }  # fmt: skip


def assert_arrays(mounted, checkpoint, expected, prefix=""):
    for name, array in expected.items():
        little = array.astype(array.dtype.newbyteorder("<"))
        np.testing.assert_array_equal(
            load_npy(mounted, checkpoint, prefix + name), little, strict=True
        )


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_are_served_from_every_container_of_a_pickle(source, mount, protocol):
    expected = arrays()
    torch.save(expected, source / "zip.pt", pickle_protocol=protocol)
    torch.save(expected, source / "legacy.pt", pickle_protocol=protocol, **LEGACY)
    (source / "plain.pkl").write_bytes(pickle.dumps(expected, protocol))
    rezip(source / "zip.pt", source / "deflated.pt")
    mounted = mount(source)
    for file in os.listdir(source):
        assert set(tensor_files(mounted, file)) == set(expected)
        assert_reads_anywhere(mounted / "tensors" / file / "large", expected["large"].tobytes())
        assert_arrays(mounted, file, expected)


def test_a_pickled_dict_in_an_npy_or_an_npz_is_served_and_other_objects_are_named(source, mount):
    expected = arrays()
    ragged = np.array([np.ones(1), np.arange(2)], dtype=object)
    np.save(source / "m.npy", expected | {"layer": [expected["c"], torch.ones(2)]})
    members = {
        "net": expected,
        "ragged": ragged,
        "w": np.ones(2),
        "config": {"a": 1},
        "records": np.zeros(2, "i4,f4"),
    }
    np.savez(source / "m.npz", **members)
    np.savez_compressed(source / "z.npz", **members)
    mounted = mount(source)
    assert_arrays(
        mounted, "m.npy", expected | {"layer.0": expected["c"], "layer.1": np.ones(2, "f4")}
    )
    for file in ("m.npz", "z.npz"):
        assert_arrays(mounted, file, expected, "net.")
        assert_arrays(
            mounted, file, {"ragged.0": ragged[0], "ragged.1": ragged[1], "w": np.ones(2)}
        )
        assert "no array: config" in warnings_of(mounted, file)
        assert "fixed bytes: records" in warnings_of(mounted, file)


def test_masked_arrays_and_those_of_ml_dtypes_are_served(source, mount):
    masked = np.ma.array([[1, 2], [3, 4]], mask=[[0, 1], [0, 0]]).T
    narrow = np.arange(6).astype(ml_dtypes.bfloat16)
    (source / "m.pkl").write_bytes(pickle.dumps({"m": masked, "n": narrow}, 4))
    mounted = mount(source)
    assert_arrays(mounted, "m.pkl", {"m": masked.data, "m.mask": masked.mask})
    assert tensor_files(mounted, "m.pkl")["n"] == ("BF16", [6], narrow.tobytes())


class FromXla:
    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        data = (self.tensor.float() if self.tensor.dtype == torch.bfloat16 else self.tensor).numpy()
        return torch._utils._rebuild_device_tensor_from_numpy, (
            data,
            self.tensor.dtype,
            "cpu",
            False,
        )


def test_tensors_saved_from_xla_are_served_as_torch_loads_them(source, mount):
    values = torch.randn(30, 40, generator=torch.manual_seed(0))
    tensors = {
        "f": values,
        "b": values.bfloat16(),
        "t": values.bfloat16().t(),
        "s": values[0, 0].bfloat16(),
    }
    torch.save({name: FromXla(tensor) for name, tensor in tensors.items()}, source / "m.pt")
    loaded = torch.load(source / "m.pt", weights_only=False)
    assert tensor_files(mount(source), "m.pt") == described(loaded)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_plain_pickle_of_tensors_is_served_as_it_loads(source, mount, protocol):
    views = random_views(CLASSIC) | {"large": torch.randn(600, 600)}
    (source / "m.pth").write_bytes(pickle.dumps(views, protocol))
    (source / "module.pkl").write_bytes(pickle.dumps(module(), protocol))
    mounted = mount(source)
    assert tensor_files(mounted, "m.pth") == described(
        pickle.loads((source / "m.pth").read_bytes())
    )
    assert tensor_files(mounted, "module.pkl") == described(module().state_dict())


def test_an_array_far_larger_than_the_limits_on_a_pickle_is_passed_over(source, weightfsctl):
    size = 5 << 30
    head, tail = pickle.dumps({"a": np.full(300, 7, np.uint8), "b": np.ones(2)}, 3).split(
        b"B,\x01\0\0" + b"\7" * 300
    )
    head = head.replace(b"M,\x01", b"\x8a\x08" + size.to_bytes(8, "little"))
    with (source / "m.pkl").open("wb") as file:
        file.write(head + b"\x8e" + size.to_bytes(8, "little"))
        file.seek(size, os.SEEK_CUR)
        file.write(tail)
    assert f"[{size}]" in weightfsctl("ls", source).stdout
    assert weightfsctl("cat", source, "b", "--values").stdout == "[1. 1.]\n"


def test_an_array_whose_bytes_do_not_fit_its_shape_is_never_served(source, weightfsctl):
    for protocol, command, cause in (4, "ls", "does not fit its bytes"), (2, "check", "is damaged"):
        data = pickle.dumps({"a": np.full(10, 200, np.uint8)}, protocol)
        (source / "m.pkl").write_bytes(data.replace(b"K\x0a", b"K\x0b"))
        result = weightfsctl(command, source / "m.pkl", status=1)
        assert cause in result.stdout + result.stderr


def test_the_tar_format_is_served_as_torch_loads_it(source, mount, weightfsctl):
    def key(number):
        return py_string(str(number)) + b"Q"

    parameter = py_call("torch.nn.parameter", "Parameter") + py_tuple(key(11), b"NN\x88\x89") + b"b"
    tensors = {10: (1, (3, 4), (1, 3), 2), 11: (2, (2,), (2,), 1)}
    storages = {1: np.arange(20, dtype=np.float32)}
    path = write_tar(
        source / "m.pth", storages, [(2, 1, 10, 5)], tensors, py_dict(t=key(10), p=parameter)
    )
    assert tensor_files(mount(source), "m.pth") == described(torch.load(path, weights_only=False))
    path.write_bytes(path.read_bytes()[:7800])
    assert "truncated" in refusal(weightfsctl, path)


def test_the_parameters_and_constants_of_torchscript_are_served(source, mount):
    def script(**members):
        return b"c__torch__\nNet\n)\x81" + py_dict(**members) + b"b"

    listed = py_call("torch.jit._pickle", "build_tensorlist", py_tuple(py_tensor([2])))
    records = {
        "data/0": FOUR_FLOATS,
        "constants/0": FOUR_FLOATS[::-1],
        "constants.pkl": b"\x80\x02" + py_tuple(py_tensor()) + b".",
        "code/__torch__.py": b"class Net(Module): pass",
    }
    write_torch_zip(source / "m.jit", script(fc=script(weight=py_tensor()), flat=listed), records)
    assert tensor_files(mount(source), "m.jit") == {
        "fc.weight": ("F32", [4], FOUR_FLOATS),
        "flat.0": ("F32", [2], FOUR_FLOATS[:8]),
        "CONSTANTS.0": ("F32", [4], FOUR_FLOATS[::-1]),
    }


class Exported(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.constant = module(), torch.rand(3)
        self.tied = self.inner[0].weight
        for dtype, name in (CLASSIC | NEWER).items():
            self.register_buffer(name, torch.arange(1, 7).reshape(2, 3).to(dtype).t())

    def forward(self, x):
        return self.inner(x) + self.constant


def test_an_exported_program_is_served_as_torch_loads_it_in_each_layout(source, mount):
    torch.export.save(torch.export.export(Exported(), (torch.ones(2, 2),)), source / "m.pt2")
    loaded = torch.export.load(source / "m.pt2")
    early = (
        "serialized_exported_program.json",
        "serialized_state_dict.pt",
        "serialized_constants.pt",
    )
    later = "m/models/model.json", "m/data/weights/model.pt", "m/data/constants/model.pt"
    for file, (program, *tables) in {"early.pt2": early, "later.pt2": later}.items():
        with zipfile.ZipFile(source / file, "w") as archive:
            archive.writestr(program, "{}")
            for name, table in zip(tables, (loaded.state_dict, loaded.constants), strict=True):
                torch.save(table, saved := io.BytesIO())
                archive.writestr(name, saved.getvalue())
            archive.writestr("m/archive_format", "pt2")
    mounted = mount(source)
    for file in os.listdir(source):
        assert tensor_files(mounted, file) == described(loaded.state_dict | loaded.constants), file


def test_compiled_and_traced_modules_have_the_names_of_their_state(source, mount):
    modules = {
        "compiled.pt": torch.compile(module(), backend="eager"),
        "fx.pt": torch.fx.symbolic_trace(module()),
    }
    for file, whole in modules.items():
        torch.save(whole, source / file)
    mounted = mount(source)
    for file, whole in modules.items():
        assert tensor_files(mounted, file) == described(whole.state_dict())


def test_quantised_sparse_and_nested_tensors_are_served_as_their_parts(source, mount):
    x = torch.randn(4, 6, generator=torch.manual_seed(0)).relu()
    scales, zeros = torch.rand(6).double() + 0.1, torch.arange(6)
    whole = torch.quantize_per_tensor(x, 0.1, -300, torch.qint32).t()
    channels = torch.quantize_per_channel(x, scales, zeros, 1, torch.quint8)
    coo, csr, bsc = x.to_sparse(), x.to_sparse_csr(), x.to_sparse_bsc((2, 2))
    odd = {"q": whole, "c": channels, "coo": coo, "csr": csr, "bsc": bsc}
    expected = {
        "x": x, "q": whole.int_repr(), "q.scale": torch.tensor(0.1, dtype=torch.float64),
        "q.zero_point": torch.tensor(-300), "c": channels.int_repr(), "c.scale": scales,
        "c.zero_point": zeros, "coo.indices": coo.indices(), "coo.values": coo.values(),
        "csr.crow_indices": csr.crow_indices(), "csr.col_indices": csr.col_indices(),
        "csr.values": csr.values(), "bsc.ccol_indices": bsc.ccol_indices(),
        "bsc.row_indices": bsc.row_indices(), "bsc.values": bsc.values(),
    }  # fmt: skip
    torch.save({"x": x} | odd, source / "zip.pt")
    torch.save({"x": x} | odd, source / "legacy.pt", **LEGACY)
    torch.save({"n": torch.nested.nested_tensor([x[0], x[1, :2]])}, source / "nested.pt")
    mounted = mount(source)
    for file in ("zip.pt", "legacy.pt"):
        assert tensor_files(mounted, file) == described(expected)
        meta = mounted.meta(file)
        assert meta["metadata"] == {"c.axis": 1} | {
            f"{n}.shape": [4, 6] for n in ("coo", "csr", "bsc")
        }
        kinds = {tensor["name"]: tensor.get("part_of") for tensor in meta["tensors"]}
        assert (kinds["x"], kinds["q"], kinds["csr.values"]) == (None, "quantised", "sparse")
    assert load_npy(mounted, "nested.pt", "n.buffer").tolist() == [*x[0], *x[1, :2]]
    assert sorted(os.listdir(mounted / "aligned")) == sorted(os.listdir(source))


def test_a_wrapper_subclass_is_served_as_its_inner_tensors(source, mount):
    torchao = pytest.importorskip("torchao.quantization")
    model = torch.nn.Sequential(torch.nn.Linear(32, 32))
    torchao.quantize_(model, torchao.Int8WeightOnlyConfig())
    torch.save(model.state_dict(), source / "pytorch_model.bin")
    weight = model[0].weight
    inner = {f"0.weight.{name}": getattr(weight, name) for name in weight.__tensor_flatten__()[0]}
    mounted = mount(source)
    assert tensor_files(mounted, "pytorch_model.bin") == described(
        inner | {"0.bias": model[0].bias}
    )
    assert os.listdir(mounted / "aligned") == ["pytorch_model.bin"]


def test_a_ranks_piece_is_served_under_its_tensors_name_with_a_warning(source, mount, weightfsctl):
    from torch.distributed import tensor as dtensor
    from torch.distributed._shard import sharded_tensor as sharded

    piece = torch.rand(2, 4)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
        shards = [
            sharded.Shard(piece * n, sharded.ShardMetadata([2 * n, 0], [2, 4], "rank:0/cpu"))
            for n in (0, 1)
        ]
        state = {
            "d": dtensor.DTensor.from_local(piece, mesh, [dtensor.Shard(0)]),
            "one": sharded.init_from_local_shards(shards[:1], 2, 4),
            "two": sharded.init_from_local_shards(shards, 4, 4),
        }
        torch.save(state, source / "m.pt")
    finally:
        torch.distributed.destroy_process_group()
    mounted = mount(source)
    assert tensor_files(mounted, "m.pt") == described(
        {"d": piece, "one": piece * 0, "two.0": piece * 0, "two.1": piece}
    )
    (warning,) = mounted.meta("m.pt")["warnings"]
    assert "this rank's piece" in warning
    assert warning.endswith(": d, one, two")


def test_each_tensor_without_data_is_named_however_many_there_are(source, mount, weightfsctl):
    names = [f"model.layers.{i}.offloaded.weight" for i in range(3000)]
    torch.save(
        dict.fromkeys(names, torch.empty(2, device="meta")) | {"w": torch.ones(1)}, source / "m.pt"
    )
    mounted = mount(source)
    assert list(tensor_files(mounted, "m.pt")) == ["w"]
    for text in warnings_of(mounted, "m.pt"), weightfsctl("check", source).stdout:
        assert set(names) <= set(text.replace(",", "").split())
    assert os.listdir(mounted / "aligned") == ["m.pt"]


def test_a_tensor_that_cannot_be_served_costs_only_itself(source, weightfsctl):
    unknown = py_tensor(
        [2],
        [2],
        storage=py_storage(count=16, kind="UntypedStorage"),
        call="_rebuild_tensor_v3",
        more=[b"ctorch\nposit32\n"],
    )
    body = py_dict(w=py_tensor(), new=py_tensor(call="_rebuild_future"), view=unknown)
    meta = json.loads(weightfsctl("ls", write_torch_zip(source / "m.pt", body), "--json").stdout)
    assert [tensor["name"] for tensor in meta["tensors"]] == ["w"]
    assert [warning.partition("since ")[2] for warning in meta["warnings"]] == [
        "it is made by _rebuild_future: new",
        "the size of an element of posit32 is unknown: view",
    ]
