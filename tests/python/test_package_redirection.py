"""The servers' plug-ins, as far as they go without a server. tests/servers has the rest."""

import logging
import os
import random

import pytest
from package import assert_same, built, need, run

built()
torch = need("torch")
reference = need("safetensors.torch")
import weightfs  # noqa: E402
from safetensors import safe_open  # noqa: E402
from weightfs._integrations.redirection import Redirection  # noqa: E402
from weightfs._integrations.serving import Redirecting  # noqa: E402

DEVICES = ["cpu", *["cuda:0"] * torch.cuda.is_available()]
SIDE = 256

pytestmark = pytest.mark.unsanitized("they spend their time in torch")


def stored(files):
    for file in files:
        with safe_open(file, "pt") as opened:
            yield from ((f"p.{name}", opened.get_tensor(name)) for name in opened.keys())  # noqa: SIM118


def loaded(files, device, loader, redirection=None):
    """The parameters after LOADER(parameters, tensor) has had each tensor of FILES."""
    shapes = {"a": (2 * SIDE, SIDE), "b": (SIDE, SIDE), "experts": (3, SIDE, SIDE)}
    made = {name: torch.zeros(shape, device=device) for name, shape in shapes.items()}
    made["half"] = torch.zeros(SIDE, SIDE, dtype=torch.float16, device=device)
    model = torch.nn.Module()
    for name, tensor in made.items():
        model.register_parameter(f"{name}_", torch.nn.Parameter(tensor, requires_grad=False))
    if not redirection:
        for _, tensor in stored(files):
            loader(made, tensor)
        return made
    with redirection.into(model):
        for _, tensor in redirection.mark(stored(files), files, "p."):
            loader(made, tensor)
    return made


@pytest.fixture
def files(source):
    generator = torch.manual_seed(0)
    names = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)] + ["extra.safetensors"]
    for n, name in enumerate(names):
        tensors = {f"t{n}.{i}": torch.randn(SIDE, SIDE, generator=generator) for i in range(8)}
        reference.save_file(tensors, source / name)
    return [str(source / name) for name in names]


HALF = SIDE // 2
PARTS = {
    "all": (1, lambda p, w: p["b"].data.copy_(w)),
    "rows": (2, lambda p, w: p["a"].narrow(0, SIDE, HALF).copy_(w.narrow(0, HALF, HALF))),
    "columns": (2, lambda p, w: p["experts"][1][:, :HALF].copy_(w.chunk(2, 1)[1])),
    "an item": (1, lambda p, w: p["experts"].__setitem__(2, w.reshape(SIDE, -1))),
}
OTHERS = [
    lambda p, w: p["b"].copy_(w.t()),
    lambda p, w: p["half"].copy_(w),
    lambda p, w: p["b"].mul_(2),
    lambda p, w: p["a"][SIDE + 3 :].fill_(1),
    lambda p, w: p["a"][SIDE + HALF :].fill_(2),
    lambda p, w: p["experts"][0].copy_(w.unsqueeze(0).unbind()[0]),
    lambda p, w: p["a"][:SIDE].copy_(p["b"]),
    lambda p, w: p["a"][HALF : SIDE + HALF].copy_(w),
    lambda p, w: p["experts"].copy_(w),
    lambda p, w: p["experts"].__setitem__([0], w.to(p["b"].device)),
    lambda p, w: p["b"].copy_(w.clone().neg_()),
    lambda p, w: w[3].add_(1),
    lambda p, w: w.data.numpy().__imul__(2),
    lambda p, w: torch.add(w, 1, out=w),
    lambda p, w: torch.cat([p["b"], p["b"]], out=p["a"]),
    lambda p, w: p["b"].copy_(w.view(torch.int32).view(torch.float32)),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("part", PARTS)
def test_only_the_part_that_is_copied_moves(files, device, part):
    share, loader = PARTS[part]
    redirection = Redirection()
    assert_same(loaded(files, device, loader, redirection), loaded(files, device, loader))
    assert redirection.moved * share == redirection.offered == 24 * SIDE * SIDE * 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(12))
def test_whatever_a_server_does_the_result_is_torchs(files, device, seed):
    steps = [loader for _, loader in PARTS.values()] * 2 + OTHERS

    def loader():
        chance = random.Random(seed)
        seen = {}

        def load(parameters, tensor):
            for step in chance.choices(steps, k=3):
                step(parameters, tensor)
            if chance.random() < 0.3:
                seen[str(len(seen))] = parameters[chance.choice(["a", "b", "experts"])].clone()

        return load, seen

    (ours, our_seen), (theirs, their_seen), redirection = loader(), loader(), Redirection()
    assert_same(loaded(files, device, ours, redirection), loaded(files, device, theirs))
    assert_same(our_seen, their_seen)
    assert redirection.moved


def test_a_name_that_two_files_have_is_left_to_the_server(files, source):
    reference.save_file({"t0.0": torch.ones(SIDE, SIDE)}, source / "again.safetensors")
    redirection = Redirection()
    both = [str(source / "again.safetensors"), *files]
    found = []
    loaded(both, "cpu", lambda p, w: found.append(torch.equal(p["b"].copy_(w), w)), redirection)
    assert all(found) and redirection.offered - redirection.moved == 2 * SIDE * SIDE * 4


def test_packed_shards_under_aligned_are_one_checkpoint(files, tmp_path, mount, weightfsctl):
    weightfsctl("pack", os.path.dirname(files[0]), tmp_path / "packed")
    mounted = mount(tmp_path / "packed")
    shown = [str(mounted / "aligned" / os.path.basename(file)) for file in files]
    loader, redirection = PARTS["all"][1], Redirection()
    assert_same(loaded(shown, "cpu", loader, redirection), loaded(files, "cpu", loader))
    assert redirection.moved == redirection.offered


def test_tensors_under_aligned_are_not_read_through_the_mount(tmp_path, mount, weightfsctl):
    tensors = {f"t{i}": torch.randn(2048, 1024) for i in range(6)}
    reference.save_file(tensors, tmp_path / "m.safetensors")
    weightfsctl("pack", tmp_path / "m.safetensors", tmp_path / "packed")
    mounted = mount(tmp_path / "packed")
    shown = [str(mounted / "aligned/m.safetensors")]
    found = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    redirection = Redirection()
    with redirection.into(torch.nn.Module()):
        for name, tensor in redirection.mark(stored(shown), shown, "p."):
            found[name.removeprefix("p.")].copy_(tensor)
    assert_same(found, tensors)
    served = weightfs.status(mounted)["counters"]["read_bytes"]
    for _ in stored(shown):
        pass
    assert served <= 2 << 20 and served < weightfs.status(mounted)["counters"]["read_bytes"]


def test_a_load_that_weightfs_had_no_part_in_says_so(caplog):
    loader = Redirecting()
    loader.log = logging.getLogger("server")
    with loader._redirected(torch.nn.Module()):
        pass
    assert "no faster" in caplog.text


def fake_vllm(top):
    loaders = top / "vllm/model_executor/model_loader"
    loaders.mkdir(parents=True)
    (top / "vllm/__init__.py").write_text("__version__ = '9.9'")
    (loaders / "__init__.py").write_text(
        "BaseModelLoader, known = type('Base', (), {}), {}\n"
        "register_model_loader = lambda name: lambda cls: known.setdefault(name, cls)"
    )


def test_the_plug_in_imports_nothing_and_a_changed_server_gets_a_sentence(tmp_path):
    fake_vllm(tmp_path)
    script = """
    sys.path.insert(0, sys.argv[1])
    from weightfs._integrations.plugins import vllm
    vllm()
    assert not {"torch", "vllm"} & set(sys.modules)
    from vllm.model_executor.model_loader import known
    assert "torch" not in sys.modules
    known["weightfs"](None)
    """
    last = run(script, tmp_path, status=1).stderr.splitlines()[-1]
    assert "does not fit vllm 9.9" in last and "tested with 0.26" in last
