"""A URL gives what the same files on a disk give, and only what is needed travels."""

import json
import os
import random
import signal
import threading
import time
from pathlib import Path

import pytest
from package import MIB, TOP, assert_same, built, eventually, need, run, sample, save_model
from test_package_pretrained import DECODER, device, facts, other_weights, ours, own  # noqa: F401
from test_package_redirection import OTHERS, PARTS, SIDE
from urls import BUCKET, HUB, Store, store  # noqa: F401

weightfs = built()
torch = need("torch")
transformers = need("transformers")
reference = need("safetensors.torch")
from weightfs._integrations.redirection import Redirection  # noqa: E402
from weightfs._integrations.remote_serving import (  # noqa: E402
    files_left_out,
    served_checkpoint,
    served_directory,
)
from weightfs._integrations.remote_tensor import remote_tensors  # noqa: E402
from weightfs._load.checkpoint import Checkpoint  # noqa: E402

# ruff: noqa: F811
Auto = transformers.AutoModelForCausalLM
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def tensors(source, store):
    large = torch.arange(2 * MIB, dtype=torch.int32).view(16, -1)
    made = sample() | {"large": large, "other": large + 1}
    reference.save_file(made, source / "model.safetensors")
    store.show(source)
    return made


@pytest.fixture
def model(source, store):
    Auto.from_pretrained(save_model(source, "llama")).save_pretrained(
        source / "sharded", max_shard_size="100KB"
    )
    store.show(source)
    return source


@pytest.fixture(params=[HUB, BUCKET, "/web/model.safetensors"])
def url(request, store):
    return store.url + request.param if request.param[0] == "/" else request.param


def test_every_function_takes_a_url(tensors, url, store, device):
    assert {tensor["name"] for tensor in weightfs.describe(url)["tensors"]} == set(tensors)
    assert store.bytes_asked < MIB
    assert_same(weightfs.load(url, device), tensors)
    assert_same(dict(weightfs.iterate(url, device)), tensors)
    assert_same(weightfs.load(url, mmap=True), tensors)
    assert_same(weightfs.attach(url, device), tensors)
    made = {"t": torch.ones(3, device=device)}
    assert_same(weightfs.publish(url, "key", lambda: {"t": made["t"].clone()}, device), made)
    assert_same(weightfs.publish(url, "key", pytest.fail, device), made)
    assert store.bytes_asked == store.size
    eventually(lambda: not any(copy["holders"] for copy in weightfs.status()["resident"]))
    assert weightfs.evict(url) >= 16 * MIB
    assert not weightfs.status()["resident"]


def test_a_name_and_a_slice_read_their_range(tensors, url, store):
    part = weightfs.load(url, names=["other"], slices={"other": (0, 4, 8)})
    assert_same(part, {"other": tensors["other"][4:8]})
    assert 2 * MIB < store.bytes_asked < 3 * MIB


@pytest.mark.parametrize("call", ["load", "attach", "describe", "evict", "from_pretrained"])
def test_a_url_that_pathlib_has_mangled(call):
    with pytest.raises(ValueError, match=r"lost a slash.*pathlib") as raised:
        getattr(weightfs, call)(
            *[Auto] * (call == "from_pretrained"), Path("https://me:secret@x/m")
        )
    assert "secret" not in str(raised.value)


WAITS = {
    "opening": (0, weightfs.load),
    "small files": (0, lambda url: weightfs.from_pretrained(Auto, url)),
    "load": (MIB, weightfs.load),
    "mmap": (MIB, lambda url: weightfs.load(url, mmap=True)),
    "attach": (MIB, weightfs.attach),
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_and_leaves_no_thread(tensors, store, wait):
    start, call = WAITS[wait]
    sent = []

    def stall(request, reply):
        reply.stalls = not start or (request.is_read and request.range[1] > start)
        if reply.stalls and not sent:
            sent.append(time.monotonic())
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    store.fault = stall
    with pytest.raises(KeyboardInterrupt):
        call(BUCKET)
    assert time.monotonic() - sent[0] < 20, "the server stalls for a minute"
    eventually(lambda: not any(thread.name.endswith("(run)") for thread in threading.enumerate()))


# Each rank has a cache of its own, as on a machine of its own. Ranks 1 and 2 see a later commit.
RANKS = """
    import multiprocessing, os, pytest, torch.distributed as dist
    from safetensors.torch import load_file
    from package import assert_same

    def main(rank, file, first, later):
        os.environ["XDG_CACHE_HOME"] += str(rank)
        os.environ["HF_ENDPOINT"] = os.environ["AWS_ENDPOINT_URL"] = later if rank else first
        dist.init_process_group("gloo", f"file://{file}.store", rank=rank, world_size=3)
        assert_same(weightfs.load("hf://org/model", group=dist.group.WORLD), load_file(file))
        with pytest.raises(ValueError, match="replaced while the ranks opened it"):
            weightfs.load("s3://bucket", group=dist.group.WORLD)
        dist.barrier()
        dist.destroy_process_group()

    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=main, args=(n, *sys.argv[1:]), daemon=True) for n in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(60)
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
"""


def test_ranks_read_each_byte_once_of_one_commit(tensors, source, store, request):
    later = Store()
    request.addfinalizer(later.stop)
    later.commit = "d1" * 20
    later.files["model.safetensors"] = reference.save(tensors | {"large": -tensors["large"]})

    def serve_the_first_commit(request, reply):
        if store.commit in request.path:
            return store.route(request)
        return None

    later.fault = serve_the_first_commit
    script = f"    sys.path.append({str(TOP / 'tests/support')!r})" + RANKS
    file = source / "model.safetensors"
    run(script, file, store.url, later.url, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert store.size <= store.bytes_asked < store.size + 2 * MIB


def test_from_pretrained_without_a_cache_fetches_once(model, url, store, device, monkeypatch):
    monkeypatch.setenv("WEIGHTFS_CACHE_LIMIT", "0")
    save_model(model, "mixtral", vocab_size=8192, num_local_experts=2)
    store.show(model)
    loaded = weightfs.from_pretrained(Auto, url, device)
    assert facts(loaded) == own(Auto, model, device)
    assert loaded.name_or_path == url
    assert store.bytes_asked < 1.3 * len(store.files["model.safetensors"])


def test_the_arguments_that_choose_files(model, store, device):
    other = other_weights(model)
    reference.save_file(other, model / "model.fp16.safetensors", {"format": "pt"})
    torch.save({name: tensor + 1 for name, tensor in other.items()}, model / "pytorch_model.bin")
    store.show(model)
    for choice in {}, {"variant": "fp16"}, {"use_safetensors": False}, {"subfolder": "sharded"}:
        assert ours(Auto, HUB, device, **choice) == own(Auto, model, device, **choice)
    expected = own(Auto, model, device, dtype=torch.half)
    index = f"{store.url}/web/sharded/model.safetensors.index.json"
    assert ours(Auto, index, device, dtype=torch.half, disable_mmap=True) == expected
    assert ours(Auto, HUB, device, dtype=torch.half, revision="a/b") == expected
    assert any(request.path.endswith("/revision/a/b") for request in store.requests)
    with pytest.raises(FileNotFoundError, match="variant"):
        ours(Auto, HUB, device, variant="absent")


@pytest.mark.parametrize(
    ("where", "name", "value"),
    [
        (HUB, "token", "secret"),
        (HUB, "token", False),
        (HUB, "cache_dir", "elsewhere"),
        (HUB, "local_files_only", True),
        (HUB, "force_download", True),
        (HUB, "proxies", {"https": "x"}),
        (HUB, "gguf_file", "m.gguf"),
        (HUB + "@main", "revision", "other"),
        (BUCKET, "revision", "main"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(store, where, name, value):
    with pytest.raises(ValueError, match=name):
        weightfs.from_pretrained(Auto, where, **{name: value})
    assert not store.requests


def test_an_adapter_is_not_left_out_silently(model, store):
    store.files["adapter_config.json"] = b"{}"
    with pytest.raises(ValueError, match="an adapter"):
        weightfs.from_pretrained(Auto, HUB)


@pytest.mark.parametrize("arguments", [{}, {"dtype": torch.half}], ids=["stored", "published"])
def test_a_shared_model(model, device, arguments):
    expected = own(Auto, model, device, **arguments) | {"trained": set()}
    for _ in range(2):
        assert ours(Auto, BUCKET, device, shared=True, **arguments) == expected
    assert len(weightfs.status()["resident"]) == 1


def test_diffusers(source, store, device):
    diffusers = need("diffusers")
    pipeline = diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(
            block_out_channels=(8,), layers_per_block=1, cross_attention_dim=32, norm_num_groups=4,
            down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), attention_head_dim=4,
        ),
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**DECODER)),
        tokenizer=None, scheduler=diffusers.DDIMScheduler(), safety_checker=None,
        feature_extractor=None, requires_safety_checker=False,
    )  # fmt: skip
    pipeline.save_pretrained(source)
    pipeline.unet.half().save_pretrained(source / "unet", variant="fp16", max_shard_size="20KB")
    store.show(source)
    cls = diffusers.DiffusionPipeline
    for choice in {"tokenizer": None}, {"tokenizer": None, "variant": "fp16"}:
        assert ours(cls, HUB, device, **choice) == own(cls, source, device, **choice)
    shared = weightfs.from_pretrained(cls, BUCKET, device, shared=True, tokenizer=None)
    assert facts(shared)["vae"] == own(diffusers.AutoModel, source / "vae", device) | {
        "trained": set()
    }
    assert shared.text_encoder.name_or_path == f"{BUCKET}/text_encoder"
    expected = own(diffusers.AutoModel, source, device, subfolder="vae")
    assert ours(diffusers.AutoModel, BUCKET, device, subfolder="vae") == expected


def test_the_real_hub(hub_model, device, monkeypatch, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    expected = own(transformers.AutoModel, hub_model(name), device)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert ours(transformers.AutoModel, f"hf://{name}", device) == expected


def as_a_server(weights, device, loader):
    shapes = {"a": (2 * SIDE, SIDE), "b": (SIDE, SIDE), "experts": (3, SIDE, SIDE)}
    made = {name: torch.zeros(shape, device=device) for name, shape in shapes.items()}
    made["half"] = torch.zeros(SIDE, SIDE, dtype=torch.half, device=device)
    model = torch.nn.ParameterList(torch.nn.Parameter(t, False) for t in made.values())
    redirection = Redirection()
    with redirection.into(model):
        for _, tensor in redirection.mark(weights, [], ""):
            loader(made, tensor)
    return made


def on_a_thread(parameters, tensor):
    thread = threading.Thread(target=lambda: parameters.update(sum=tensor[1:].sum(0)))
    thread.start()
    thread.join()


def as_data(parameters, tensor):
    parameters["data"] = torch.nn.Parameter(torch.empty(0))
    parameters["data"].data = tensor[5:9]


@pytest.mark.parametrize("seed", range(6))
def test_whatever_a_server_does_with_remote_tensors_the_result_is_torchs(store, device, seed):
    generator = torch.manual_seed(seed)
    stored = {f"t{i:02}": torch.randn(SIDE, SIDE, generator=generator) for i in range(12)}
    store.files["model.safetensors"] = reference.save(stored)
    steps = [loader for _, loader in PARTS.values()] * 2 + OTHERS + [on_a_thread, as_data]

    def outcomes(weights):
        chance = random.Random(seed)
        seen = {}

        def load(parameters, tensor):
            for step in chance.choices(steps, k=4):
                step(parameters, tensor)
            seen.update({f"{len(seen)} {n}": t.detach().clone() for n, t in parameters.items()})

        as_a_server(weights, device, load)
        return seen

    assert_same(outcomes(remote_tensors(Checkpoint(BUCKET))), outcomes(stored.items()))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["copied", "cast"])
def test_a_ranks_part_is_all_that_travels(tensors, store, device, dtype):
    part = torch.zeros(4, MIB // 8, dtype=dtype, device=device)
    with Redirection().into(torch.nn.Module()):
        part.copy_(dict(remote_tensors(Checkpoint(BUCKET)))["other"].narrow(0, 4, 4))
    assert torch.equal(part.cpu(), tensors["other"][4:8].to(dtype))
    assert store.bytes_asked < 3 * MIB


def test_a_servers_directory_has_no_weights_no_secret_and_one_version(model, store, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    url = f"{store.url}/web/model.safetensors?signature=secret"
    directory = Path(served_directory(url, None))
    assert str(directory) == served_directory(url, None)
    assert not any(b"secret" in file.read_bytes() for file in directory.iterdir())
    assert (directory / "config.json").read_bytes() == store.files["config.json"]
    header = json.loads((directory / "model.safetensors").read_bytes()[8:])
    assert header.keys() == other_weights(model).keys()
    with pytest.raises(Exception, match="header"):
        reference.load_file(directory / "model.safetensors")
    store.requests.clear()
    served_checkpoint(str(directory))
    assert store.requests[0].query == {"signature": "secret"}
    store.files["model.safetensors"] = reference.save(other_weights(model))
    with pytest.raises(ValueError, match="replaced after the server started"):
        served_checkpoint(str(directory))


@pytest.mark.parametrize("top", [HUB, BUCKET])
def test_a_server_gets_what_the_index_lists_and_hears_of_the_rest(model, store, top):
    for name in "mtp", "model":
        reference.save_file({"stray": torch.ones(2)}, model / f"sharded/{name}.safetensors")
    store.show(model)
    directory = served_directory(f"{top}/sharded", None)
    assert {e.name for e in served_checkpoint(directory).select()} == other_weights(model).keys()
    assert files_left_out(directory) == ["model.safetensors", "mtp.safetensors"]


@pytest.mark.parametrize("top", [HUB, BUCKET])
@pytest.mark.parametrize(
    ("own", "stray", "is_refused"),
    [
        ("model.safetensors", "vision.safetensors", True),
        ("model.safetensors", "vision.safetensors.packed", True),
        ("pytorch_model.bin", "projector.bin", True),
        ("pytorch_model.bin", "weights.safetensors", True),
        ("model.safetensors", "pytorch_model.bin", False),
        ("model.safetensors", "consolidated.safetensors", False),
        ("model.safetensors", "._model.safetensors", False),
        ("pytorch_model.bin", "training_args.bin", False),
    ],
)
def test_a_file_that_a_server_would_read_too_is_refused(source, store, top, own, stray, is_refused):
    for name in own, stray:
        save = torch.save if name.endswith(".bin") else reference.save_file
        save({name: torch.ones(2)}, source / name)
    (source / "config.json").write_text("{}")
    store.show(source)
    if is_refused:
        with pytest.raises(ValueError, match=f"would also read {stray.removesuffix('.packed')},"):
            served_directory(top, None)
    url = f"{top}/{own}" if is_refused else top
    assert [e.name for e in served_checkpoint(served_directory(url, None)).select()] == [own]


def test_status_is_the_commands_with_the_cache(tensors, weightfsctl):
    printed = json.loads(weightfsctl("status", "--json").stdout)
    assert weightfs.status().keys() == printed.keys() >= {"cache", "log"}
    weightfsctl("check", BUCKET)
    assert weightfs.status()["cache"]["size"] > 16 * MIB
