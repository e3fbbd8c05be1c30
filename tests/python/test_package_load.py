"""weightfs.load and weightfs.iterate on the CPU."""

import errno
import gc
import io
import json
import os

import pytest
import stwriter
from package import MIB, assert_same, built, need, raw, run, sample, write_sparse

weightfs = built()
numpy = need("numpy")
torch = need("torch")
reference = need("safetensors.torch")

TENSORS = sample()


@pytest.fixture
def file(source):
    reference.save_file(TENSORS, source / "model.safetensors")
    return source / "model.safetensors"


@pytest.fixture(params=["plain", "mounted"])
def path(request, file):
    return file if request.param == "plain" else request.getfixturevalue("mount")(file.parent).path


def test_importing_imports_no_framework():
    run("assert not {'torch', 'numpy', 'transformers'} & set(sys.modules)")


def test_load_and_iterate_give_what_was_saved(path):
    assert_same(weightfs.load(path), TENSORS)
    assert_same(dict(weightfs.iterate(path)), TENSORS)


def test_every_dtype_of_a_misaligned_file_has_its_bytes(source):
    written = {name: stwriter.tensor(name, (3, 8), name) for name in stwriter.BITS}
    loaded = weightfs.load(stwriter.write(source / "all.safetensors", written))
    assert {name: raw(t) for name, t in loaded.items()} == {n: t.data for n, t in written.items()}
    assert (loaded["F4"].dtype, loaded["F4"].shape) == (torch.float4_e2m1fn_x2, (3, 4))
    assert (loaded["F6_E2M3"].dtype, loaded["F6_E2M3"].shape) == (torch.uint8, (3, 6))
    assert loaded["F8_E8M0"].dtype == torch.float8_e8m0fnu


def test_a_torch_without_the_exchange_api_gets_the_same_tensors(source, monkeypatch):
    written = {name: stwriter.tensor(name, (3, 8), name) for name in stwriter.BITS}
    file = stwriter.write(source / "all.safetensors", written)
    expected = weightfs.load(file)
    monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None, raising=False)
    assert_same(weightfs.load(file), expected)
    assert_same(weightfs.load(file, own_storage=True), expected)


def test_own_storage_can_be_resized_as_torchs_own(path):
    cut = {"a.f32": (1, 2, 4), "a.bf16": (0, 1, 3)}
    for arguments in {}, {"slices": cut}, {"dtype": torch.half}:
        expected = weightfs.load(path, **arguments)
        for get in weightfs.load, weightfs.iterate:
            tensors = dict(get(path, own_storage=True, **arguments))
            # NumPy's view of a tensor would fix its size for good.
            assert_same({name: tensor.clone() for name, tensor in tensors.items()}, expected)
            for tensor in tensors.values():
                assert tensor.untyped_storage().nbytes() == tensor.nbytes
                assert tensor.untyped_storage().resize_(0).nbytes() == 0


@pytest.mark.parametrize("arguments", [{"mmap": True}, {"framework": "numpy"}])
def test_own_storage_is_refused_where_it_cannot_be_had(file, arguments):
    with pytest.raises(ValueError, match="own_storage"):
        weightfs.load(file, own_storage=True, **arguments)


@pytest.fixture
def indexed(source):
    """Three shards of two tensors, and an index that leaves one tensor out."""
    shards = {f"part{n}.safetensors": list(TENSORS)[2 * n : 2 * n + 2] for n in range(3)}
    for shard, names in shards.items():
        reference.save_file({name: TENSORS[name] for name in names}, source / shard)
    places = {name: shard for shard, names in shards.items() for name in names if name != "a.f16"}
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return source


@pytest.mark.parametrize("names", [["b.f64"], ["a.f32", "b.i64"], ["a.f16"], ["a.f16", "a.bf16"]])
def test_names_give_the_same_from_some_shards_as_from_all(indexed, mount, names):
    for path in indexed, mount(indexed):
        assert_same(weightfs.load(path, names=names), {name: TENSORS[name] for name in names})
        with pytest.raises(KeyError, match="absent"):
            weightfs.load(path, names=[*names, "absent"])


def test_names_open_only_their_shards_but_miss_an_absent_one(indexed):
    (indexed / "part0.safetensors").write_bytes(b"\xff" * 100)
    assert_same(weightfs.load(indexed, names=["b.f64"]), {"b.f64": TENSORS["b.f64"]})
    with pytest.raises(OSError, match=r"part0\.safetensors"):
        weightfs.load(indexed, names=["a.f32"])
    (indexed / "part0.safetensors").unlink()
    with pytest.raises(OSError, match=r"part0\.safetensors"):
        weightfs.load(indexed, names=["b.f64"])


def test_numpy_and_dlpack_give_writable_arrays(file):
    need("ml_dtypes")
    arrays = weightfs.load(file, framework="numpy")
    exported = weightfs.load(file, framework="dlpack")
    for name, tensor in TENSORS.items():
        assert arrays[name].dtype.name == str(tensor.dtype).removeprefix("torch.")
        assert (arrays[name].shape, arrays[name].tobytes()) == (tensor.shape, raw(tensor))
        assert arrays[name].flags.writeable
    assert_same({name: torch.from_dlpack(t) for name, t in exported.items()}, TENSORS)
    array = numpy.from_dlpack(exported["a.f32"])
    del exported
    assert array.flags.writeable
    assert array.tobytes() == raw(TENSORS["a.f32"])


def test_tensors_can_be_saved_and_assigned_as_they_are(source):
    model = torch.nn.Linear(256, 256)
    reference.save_file(model.state_dict(), source / "model.safetensors")
    loaded = weightfs.load(source)
    reference.save_file(loaded, source / "model.safetensors")
    assert_same(reference.load_file(source / "model.safetensors"), model.state_dict())
    alone = io.BytesIO()
    torch.save(loaded["bias"], alone)
    assert alone.tell() < loaded["weight"].nbytes / 10
    other = torch.nn.Linear(256, 256, device="meta")
    other.load_state_dict(loaded, assign=True)
    assert other.weight.data_ptr() == loaded["weight"].data_ptr()
    assert torch.equal(other(torch.ones(256)), model(torch.ones(256)))


def test_names_and_prefix_select(path):
    assert set(weightfs.load(path, prefix="a.")) == {"a.f32", "a.bf16", "a.f16"}
    chosen = ["b.i64", "odd/né", "a.f16"]
    assert_same(weightfs.load(path, names=chosen), {name: TENSORS[name] for name in chosen})
    assert weightfs.load(path, names=[]) == {}
    assert list(weightfs.iterate(path, prefix="none")) == []
    with pytest.raises(KeyError, match="has no tensor 'missing'"):
        weightfs.load(path, names=["scalar", "missing"])


def test_dtype_casts_wide_floats_and_nothing_else(file):
    wide = {"a.f32", "a.bf16", "a.f16", "b.f64", "scalar", "empty"}
    expected = {name: t.half() if name in wide else t for name, t in TENSORS.items()}
    loaded = weightfs.load(file, dtype=torch.float16)
    assert_same(loaded, expected)
    assert list(loaded) == list(weightfs.load(file))
    assert_same(dict(weightfs.iterate(file, dtype="float16")), expected)
    arrays = weightfs.load(file, framework="numpy", dtype="float16", names=["a.f32"])
    assert arrays["a.f32"].tobytes() == raw(expected["a.f32"])


@pytest.mark.parametrize("framework", ["torch", "numpy", "dlpack"])
def test_every_slice_on_every_dimension_equals_narrow(file, framework):
    need("ml_dtypes")
    for name in ["a.bf16", "a.f16", "b.f8", "b.i64", "empty"]:
        whole = TENSORS[name]
        for dim, length in enumerate(whole.shape):
            for start, stop in [(a, b) for b in range(length + 1) for a in range(b + 1)]:
                cut = {name: (dim - whole.dim() * (start % 2), start, stop)}
                loaded = weightfs.load(file, framework=framework, slices=cut)
                found, expected = loaded[name], whole.narrow(dim, start, stop - start).contiguous()
                found = torch.from_dlpack(found) if framework == "dlpack" else found
                assert found.shape == expected.shape
                if expected.numel():
                    assert (found.tobytes() if framework == "numpy" else raw(found)) == raw(
                        expected
                    )


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


def test_a_slice_that_is_one_range_is_all_that_is_read(source):
    file = write_sparse(source / "model.safetensors", [16 * MIB])
    before = bytes_read()
    assert weightfs.load(file, slices={"t0": (0, MIB, 2 * MIB)})["t0"].shape == (MIB,)
    assert MIB <= bytes_read() - before < 2 * MIB


def mapped(file):
    with open("/proc/self/maps") as maps:
        return str(file) in maps.read()


def test_mmap_gives_private_views_that_end_with_the_last_tensor(file):
    before = file.read_bytes()
    views = weightfs.load(file, mmap=True, slices={"a.f32": (0, 2, 5), "a.bf16": (1, 1, 3)})
    cut = {"a.f32": TENSORS["a.f32"][2:5], "a.bf16": TENSORS["a.bf16"][:, 1:3]}
    assert_same(views, TENSORS | cut)
    last = views["a.f32"].zero_()
    del views
    assert mapped(file)
    assert file.read_bytes() == before
    del last
    assert not mapped(file)


def test_mmap_copies_what_is_misaligned(source):
    written = {"x": stwriter.tensor("F32", (5,)), "y": stwriter.tensor("U8", (5,))}
    loaded = weightfs.load(stwriter.write(source / "m.safetensors", written), mmap=True)
    assert loaded["x"].data_ptr() % 4 == 0
    assert [raw(t) for t in loaded.values()] == [t.data for t in written.values()]


MEMORY = """
    def megabytes(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) >> 10 for line in status if line.startswith(field))
"""


@pytest.mark.unsanitized("a sanitizer holds on to freed memory")
def test_a_slab_ends_with_its_last_tensor(source):
    write_sparse(source / "model.safetensors", [100 * MIB, 100 * MIB, 300 * MIB, 1])
    script = """
    tensors = weightfs.load(sys.argv[1], framework="numpy")
    assert [t[0] for t in tensors.values()] == [1, 2, 3, 4]
    for name in ["t0", "t1", "t2"]:
        before = megabytes("VmRSS")
        del tensors[name]
        print(round(before - megabytes("VmRSS"), -2))
    """
    assert run(MEMORY + script, source).stdout.split() == ["0", "200", "300"]


@pytest.mark.unsanitized("a sanitizer holds on to freed memory")
def test_iterate_holds_a_few_slabs_however_large_the_model(source):
    write_sparse(source / "model.safetensors", [130 * MIB] * 12)
    script = """
    firsts = [t[0] for _, t in weightfs.iterate(sys.argv[1], framework="numpy")]
    assert firsts == list(range(1, 13))
    print(megabytes("VmHWM"))
    """
    assert int(run(MEMORY + script, source).stdout) < 4 * 130


def test_an_abandoned_iteration_leaves_nothing_open(source):
    file = write_sparse(source / "model.safetensors", [130 * MIB] * 3)
    gc.collect()
    before = os.listdir("/proc/self/fd")
    assert next(weightfs.iterate(file))[0] == "t0"
    assert os.listdir("/proc/self/fd") == before


def test_ctrl_c_from_another_thread_stops_a_load(source):
    write_sparse(source / "model.safetensors", [4096 * MIB, 1])
    script = """
    import numpy, os, signal, threading, time

    before = megabytes("VmRSS")

    def interrupt():  # gets this far only if the load has let go of the GIL
        while megabytes("VmRSS") < before + 70:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    try:
        weightfs.load(sys.argv[1], framework="numpy", options="threads=1")
    except KeyboardInterrupt:
        print(megabytes("VmHWM"))
    assert weightfs.load(sys.argv[1], framework="numpy", names=["t1"])["t1"][0] == 2
    """
    assert int(run(MEMORY + script, source).stdout) < 4096


@pytest.mark.unsanitized("a forked child may find its allocator locked")
def test_a_forked_child_can_load(file):
    script = """
    import os
    kept = weightfs.load(sys.argv[1], framework="dlpack")
    if os.fork() == 0:
        sys.exit(len(weightfs.load(sys.argv[1], framework="dlpack")))
    assert os.waitstatus_to_exitcode(os.wait()[1]) == len(kept)
    """
    run(script, file)


def test_two_threads_leave_the_garbage_collector_on(file, monkeypatch):
    """The first ends its pause just after the second has seen that the collector is off."""
    first = weightfs._load.frameworks.uncollected()
    first.__enter__()
    is_enabled = gc.isenabled

    def look_and_let_the_first_end():
        monkeypatch.undo()
        seen = is_enabled()
        first.__exit__(None, None, None)
        return seen

    monkeypatch.setattr(gc, "isenabled", look_and_let_the_first_end)
    try:
        weightfs.load(file)
        assert gc.isenabled is is_enabled and gc.isenabled()
        gc.disable()
        weightfs.load(file)
        assert not gc.isenabled(), "as the program had it"
    finally:
        gc.enable()


def test_a_child_that_is_forked_during_a_load_collects_garbage():
    script = """
    import gc, os
    with weightfs._load.frameworks.uncollected():
        if os.fork() == 0:
            os._exit(not gc.isenabled())
    assert os.wait()[1] == 0
    """
    run(script)


def test_progress_shows_a_bar_only_when_asked(file, capsys):
    weightfs.load(file)
    assert capsys.readouterr().err == ""
    weightfs.load(file, progress=True)
    assert "#] 100%" in capsys.readouterr().err


def test_errors_carry_the_librarys_message(file):
    with pytest.raises(FileNotFoundError, match=r"nothing\.safetensors: No such file"):
        weightfs.load(file.parent / "nothing.safetensors")
    with pytest.raises(OSError, match="give the path") as raised:
        weightfs.evict()
    assert raised.value.errno == errno.EINVAL
    with pytest.raises(OSError, match="threads=0: give a number"):
        weightfs.load(file, options="threads=0")
    pending = weightfs.iterate(file)
    os.truncate(file, file.stat().st_size - 1)
    with pytest.raises(OSError, match=r"model\.safetensors: changed"):
        next(pending)
    with pytest.raises(OSError, match=r"model\.safetensors: "):
        weightfs.load(file)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "mps"}, "no device"),
        ({"framework": "jax"}, "choose one of"),
        ({"framework": "numpy", "device": "cuda"}, "no GPU arrays"),
        ({"framework": "dlpack", "device": 0, "mmap": True}, "mmap=True needs"),
        ({"framework": "dlpack", "dtype": "float16"}, "needs a framework"),
        ({"dtype": torch.int8}, "floating-point"),
        ({"slices": {"a.f32": (2, 0, 1)}}, "no dimension 2"),
        ({"slices": {"a.f32": (0, 0, 34)}}, "not within"),
    ],
)
def test_wrong_arguments_are_refused(file, arguments, message):
    with pytest.raises(ValueError, match=message):
        weightfs.load(file, **arguments)
