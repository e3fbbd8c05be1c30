"""ONNX, against the onnx package."""

import os
import struct
import time

import pytest

onnx = pytest.importorskip("onnx")
import numpy as np  # noqa: E402
from onnx import TensorProto, helper, numpy_helper  # noqa: E402
from oracles import assert_reads_anywhere, assert_same_floats, load_npy, refusal, tensor_files  # noqa: E402

PACKED = {"UINT4", "INT4", "UINT2", "INT2", "FLOAT6E2M3", "FLOAT6E3M2"}
TYPES = {
    name: code for name, code in TensorProto.DataType.items() if name not in ("UNDEFINED", "STRING")
}


def graph(initializers=(), nodes=(), **more):
    return helper.make_graph(list(nodes), "g", [], [], list(initializers), **more)


def save(path, initializers=(), nodes=(), **options):
    onnx.save(helper.make_model(graph(initializers, nodes)), path, **options)
    return path


def constant(name, **value):
    return helper.make_node("Constant", [], [name], **value)


def weights(count=3):
    rng = np.random.default_rng(0)
    return {f"w{i}": rng.normal(size=(20, 30)).astype(np.float32) for i in range(count)}


def tensors_of(arrays):
    return [numpy_helper.from_array(array, name) for name, array in arrays.items()]


def assert_served(mounted, checkpoint, arrays):
    served = {
        name: (shape, data) for name, (_, shape, data) in tensor_files(mounted, checkpoint).items()
    }
    assert served == {name: (list(a.shape), a.tobytes()) for name, a in arrays.items()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("raw", [True, False])
def test_every_type_is_served_as_onnx_reads_it(source, mount, raw):
    rng = np.random.default_rng(1)
    tensors = []
    for name, code in TYPES.items():
        array = rng.integers(-(2**40), 2**40, (3, 8)) if "INT" in name else rng.normal(size=(3, 8))
        array = array.astype(helper.tensor_dtype_to_np_dtype(code))
        tensors.append(
            numpy_helper.from_array(array, name)
            if raw
            else helper.make_tensor(name, code, (3, 8), array)
        )
    onnx.save(helper.make_model(graph(tensors)), source / "m.onnx")
    mounted = mount(source)
    served = tensor_files(mounted, "m.onnx")
    for tensor in onnx.load(source / "m.onnx").graph.initializer:
        array = numpy_helper.to_array(tensor)
        if not raw and tensor.name.startswith("FLOAT6"):
            assert tensor.name in "".join(mounted.meta("m.onnx")["warnings"])
            continue
        assert served[tensor.name][1:] == ([3, 8], numpy_helper.from_array(array).raw_data), (
            tensor.name
        )
        if tensor.name not in PACKED:
            values = load_npy(mounted, "m.onnx", tensor.name)
            if values.dtype == array.dtype:
                np.testing.assert_array_equal(values, array)
            else:
                assert_same_floats(values, array.astype(np.float32))


def test_a_large_tensor_of_varints_reads_at_any_offset(source, mount):
    array = np.random.default_rng(0).integers(-128, 128, 3_000_000).astype(np.int8)
    save(source / "m.onnx", [helper.make_tensor("w", TensorProto.INT8, array.shape, array)])
    assert_reads_anywhere(mount(source) / "tensors/m.onnx/w", array.tobytes())


def test_constants_subgraphs_functions_and_sparse_tensors_are_served(source, mount):
    w = weights(6)
    t = {tensor.name: tensor for tensor in tensors_of(w)}
    inner = helper.make_node(
        "Loop", [], ["l"], body=graph([t["w1"]], [constant("deep", value=t["w2"])])
    )
    indices = np.array([1, 5])
    sparse = helper.make_sparse_tensor(*tensors_of({"s": w["w0"][0, :2], "i": indices}), [2, 3])
    nodes = [
        helper.make_node(
            "If", ["c"], ["o"], then_branch=graph([t["w3"]], [inner]), else_branch=graph()
        ),
        helper.make_node("ConstantOfShape", ["x"], ["fill"], value=t["w0"]),
        helper.make_node("Custom", [], ["out"], domain="example", table=t["w5"]),
        constant("f", value_float=1.5),
        constant("fs", value_floats=[1.0, -2.0, 3.0]),
        constant("i", value_int=-7),
        constant("is", value_ints=[300, -1, 0]),
        constant("text", value_string="a"),
        constant("cs", sparse_value=sparse),
    ]
    function = helper.make_function("example", "F", [], ["k"], [constant("k", value=t["w4"])], [])
    strings = helper.make_tensor("names", TensorProto.STRING, [1], [b"a"])
    model = helper.make_model(
        graph([t["w0"], strings], nodes, sparse_initializer=[sparse]), functions=[function]
    )
    helper.set_model_props(model, {"author": "é"})
    onnx.save(model, source / "m.onnx")
    mounted = mount(source)
    assert_served(
        mounted,
        "m.onnx",
        {
            "w0": w["w0"],
            "w1": w["w1"],
            "deep": w["w2"],
            "w3": w["w3"],
            "k": w["w4"],
            "out.table": w["w5"],
            "f": np.float32(1.5),
            "fs": np.float32([1, -2, 3]),
            "i": np.int64(-7),
            "is": np.int64([300, -1, 0]),
            "s.values": w["w0"][0, :2],
            "s.indices": indices,
            "cs.values": w["w0"][0, :2],
            "cs.indices": indices,
        },
    )
    meta = mounted.meta("m.onnx")
    assert (meta["format"], meta["metadata"]) == (
        "onnx",
        {"author": "é", "s.shape": [2, 3], "cs.shape": [2, 3]},
    )
    assert "no fixed size: text, names" in "".join(meta["warnings"])


def test_one_name_in_two_branches_is_served_twice(source, mount):
    one, two = (graph(tensors_of({"w": np.int8([n])})) for n in (1, 2))
    save(
        source / "m.onnx",
        nodes=[helper.make_node("If", ["c"], ["o"], then_branch=one, else_branch=two)],
    )
    assert sorted(data for _, _, data in tensor_files(mount(source), "m.onnx").values()) == [
        b"\1",
        b"\2",
    ]


@pytest.mark.parametrize(
    "place", [{"location": "w.data"}, {"location": "sub/w.bin"}, {"all_tensors_to_one_file": False}]
)
def test_external_data_is_served_and_shares_in_the_version_and_the_rights(
    source, mount, weightfsctl, place
):
    (source / "sub").mkdir()
    arrays = weights()
    nodes = [constant("c", value=numpy_helper.from_array(arrays["w0"], "c"))]
    save(
        source / "m.onnx",
        tensors_of(arrays),
        nodes,
        save_as_external_data=True,
        convert_attribute=True,
        **place,
    )
    mounted = mount(source, "refresh=0")
    assert_served(mounted, "m.onnx", arrays | {"c": arrays["w0"]})
    before = mounted.meta("m.onnx")
    data = next(t["source"] for t in before["tensors"] if t["name"] == "w1")
    assert data in before["files"]
    assert not data.endswith(".onnx")
    os.chmod(data, 0o600)
    os.utime(data, (time.time() + 5,) * 2)
    assert mounted.meta("m.onnx")["version"] != before["version"]
    assert (mounted / "tensors/m.onnx/w1").stat().st_mode & 0o777 == 0o600
    assert (mounted / "tensors/m.onnx").stat().st_mode & 0o777 == 0o700
    os.truncate(data, 100)
    assert f"{data}: truncated" in mounted.meta("m.onnx")["error"]
    os.unlink(data)
    assert f"{data}: this shard is missing" in weightfsctl("ls", source / "m.onnx", status=1).stderr


def external(location, **entries):
    tensor = TensorProto(
        name="w", data_type=TensorProto.FLOAT, dims=[1], data_location=TensorProto.EXTERNAL
    )
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=value)
    return [tensor]


def nested(depth):
    """As bytes, since protobuf has a limit of its own."""

    def field(number, data):
        length = len(data)
        return bytes([number << 3 | 2, length & 127 | 128, length >> 7]) + data

    data = b""
    for _ in range(depth):
        data = field(1, field(5, field(6, data)))
    return b"\x08\x08" + field(7, data)


def serialised(tensors):
    return helper.make_model(graph(tensors)).SerializeToString()


def sized(dims, **data):
    return serialised([TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims, **data)])


REFUSED = {
    '"../w.data" is refused': serialised(external("../w.data")),
    '"/w.data" is refused': serialised(external("/w.data")),
    "has no location": serialised(external("")),
    "is no number": serialised(external("w.data", offset="-4")),
    "which 8 stored ones do not fit": serialised(external("w.data", length="8")),
    "which 4 stored ones do not fit": sized([2], raw_data=bytes(4)),
    "which 12 stored ones do not fit": sized([2], float_data=[1, 2, 3]),
    "negative, or overflows": sized([-1], raw_data=bytes(4)),
    "more dimensions than the limit": sized([1] * 33, raw_data=bytes(4)),
    "the name w0 appears twice": serialised(tensors_of(weights(1)) * 2),
    "truncated": serialised(tensors_of(weights()))[:3000],
    "the protobuf is damaged": b"\x08\x08\x3a\x02\x2a\x05",
    "nest deeper than the limit": nested(100),
    "Git LFS pointer": b"version https://git-lfs.example/spec/v1\n",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_model_is_refused_with_its_cause(source, weightfsctl, cause):
    for directory in source, source.parent:
        (directory / "w.data").write_bytes(struct.pack("<2f", 1, 2))
    (source / "m.onnx").write_bytes(REFUSED[cause])
    assert cause in refusal(weightfsctl, source / "m.onnx")


def test_a_public_model_is_served_as_onnx_reads_it(hub_model, mount):
    directory = hub_model("Xenova/all-MiniLM-L6-v2", ["onnx/model.onnx"])
    whole = onnx.load(directory / "model.onnx").graph
    tensors = {tensor.name: tensor for tensor in whole.initializer}
    tensors |= {n.output[0]: n.attribute[0].t for n in whole.node if n.op_type == "Constant"}
    assert_served(
        mount(directory),
        "model.onnx",
        {n: numpy_helper.to_array(t) for n, t in tensors.items()},
    )
