"""Tensors that are not a plain copy of their file reach the GPU decoded, on every path."""

import zlib

import numpy as np
import pytest
from rig import cuda
from rig.checks import counting
from rig.library import Checkpoint
from rig.models import assert_same, image


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("options", ["copy=staged", "pin"])
def test_strided_swapped_and_deflated_tensors_arrive_row_major(bench, gpu, tmp_path, save, options):
    values = np.random.default_rng(5).integers(1 << 16, size=(701, 1013), dtype="<i4")
    arrays = {"plain": values, "strided": values.T, "swapped": (values + 1).astype(">i4")}
    save(tmp_path / "arrays.npz", **arrays)
    mount = bench.mount(options, source=tmp_path)
    tensors = mount.meta(tmp_path / "arrays.npz")["tensors"]
    assert {tensor["name"] for tensor in tensors if tensor["source_offset"] is None} >= {
        "strided",
        "swapped",
    }
    for path in mount.path, tmp_path:
        with Checkpoint(path, options) as checkpoint, cuda.Memory(checkpoint.size) as memory:
            with counting(mount) as growth:
                checkpoint.copy_whole(memory.address)
            parts = [
                (t["layout_offset"], arrays[t["name"]].astype("<i4").tobytes()) for t in tensors
            ]
            assert_same(memory.read(), image(memory.size, (0, bytes(checkpoint.size)), *parts))
        assert growth.gpu_copies == 0


@pytest.mark.parametrize("options", ["copy=staged", "pin"])
@pytest.mark.seconds(240)
def test_assembled_and_encoded_tensors_arrive_whole(bench, gpu, tmp_path, options):
    torch = pytest.importorskip("torch")
    from writers import cut, write_distributed

    values = torch.randn(701, 1013, generator=torch.manual_seed(0))
    cuts = {"rows": [[300], []], "blocks": [[300], [1, 500]]}
    write_distributed(
        tmp_path / "run", {n: (values, cut(values.shape, e)) for n, e in cuts.items()}
    )
    torch.save({"array": values.numpy()}, tmp_path / "arrays.pt")
    mount = bench.mount(options, source=tmp_path)
    for top in (mount.path / "tensors", tmp_path):
        for name in ("run", "arrays.pt"):
            tensors = mount.meta(tmp_path / name)["tensors"]
            with (
                Checkpoint(top / name, options) as checkpoint,
                cuda.Memory(checkpoint.size) as memory,
            ):
                checkpoint.copy_whole(memory.address)
                parts = [(t["layout_offset"], values.numpy().tobytes()) for t in tensors]
                assert_same(memory.read(), image(memory.size, (0, bytes(checkpoint.size)), *parts))


@pytest.mark.seconds(240)
def test_raw_typed_and_external_tensors_of_onnx_arrive_whole(bench, gpu, tmp_path):
    onnx = pytest.importorskip("onnx")
    values = np.random.default_rng(5).integers(-(1 << 20), 1 << 20, (301, 1013), "<i4")
    tensors = [onnx.numpy_helper.from_array(values, name) for name in ("raw", "external")]
    tensors.append(onnx.helper.make_tensor("typed", onnx.TensorProto.INT32, values.shape, values))
    onnx.external_data_helper.set_external_data(tensors[1], "weights.data")
    graph = onnx.helper.make_graph([], "graph", [], [], tensors)
    onnx.save(onnx.helper.make_model(graph), tmp_path / "model.onnx")
    found = bench.mount(source=tmp_path).meta(tmp_path / "model.onnx")["tensors"]
    assert len(found) == 3 and (tmp_path / "weights.data").stat().st_size == values.nbytes
    with Checkpoint(tmp_path) as checkpoint, cuda.Memory(checkpoint.size) as memory:
        checkpoint.copy_whole(memory.address)
        parts = [(tensor["layout_offset"], values.tobytes()) for tensor in found]
        assert_same(memory.read(), image(memory.size, (0, bytes(checkpoint.size)), *parts))


@pytest.mark.parametrize("options", ["copy=staged", "pin"])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.seconds(240)
def test_a_derived_checkpoint_is_loaded_and_attached(
    bench, service, gpu, tmp_path, options, is_packed
):
    torch = pytest.importorskip("torch")
    from derivations import derived

    values = torch.randn(768, 1024, generator=torch.manual_seed(0))
    fp8, scales = values.to(torch.float8_e4m3fn), values[:6, :8]
    tensors = {"kept": values, "cast": -values, "w": fp8, "w_scale_inv": scales}
    derived(tmp_path, tensors, {"dequantize": "*", "to": "F16"}, {"cast": "cast", "to": "F16"})
    if is_packed:
        service.ctl("pack", (tmp_path / "base").rename(tmp_path / "plain"), tmp_path / "base")
    scaled = fp8.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    expected = {"kept": values, "cast": -values.half(), "w": scaled.half()}
    mount = bench.mount(options, source=tmp_path)
    parts = [
        (t["layout_offset"], expected[t["name"]].numpy().tobytes())
        for t in mount.meta(tmp_path / "out.safetensors")["tensors"]
    ]
    for top in (mount.path / "tensors", tmp_path):
        with (
            Checkpoint(top / "out.safetensors", options) as checkpoint,
            cuda.Memory(checkpoint.size) as memory,
        ):
            checkpoint.copy_whole(memory.address)
            assert_same(memory.read(), image(memory.size, (0, bytes(checkpoint.size)), *parts))
            client = bench.client(gpu.name)
            client.call("attach", top / "out.safetensors", gpu.name)
            assert client.call("checksum") == zlib.crc32(memory.read())
