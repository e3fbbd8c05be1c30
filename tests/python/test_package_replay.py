"""What tells two models apart, and what of a publisher's loading reaches another process's."""

import collections
import functools
import os
import random
import threading
import types

import pytest
from package import built, need

built()
torch = need("torch")
numpy = need("numpy")
reference = need("safetensors.torch")
from weightfs._load.checkpoint import Checkpoint  # noqa: E402
from weightfs._share.changes import Snapshot, replay  # noqa: E402
from weightfs._share.keys import spell, versions_of  # noqa: E402
from weightfs._share.publishing import Claim  # noqa: E402

pytestmark = pytest.mark.unsanitized("they spend their time in torch")


class Slotted:
    __slots__ = ("__value",)

    def __init__(self, value):
        self.__value = value


class Plain:
    pass


class Noted(dict):
    pass


def having(value, **attributes):
    vars(value).update(attributes)
    return value


def module(number):
    made = types.ModuleType("settings")
    exec(f"SCALE = {number}\ndef scale(): return (lambda: SCALE)()", vars(made))
    return made


def layer(number):
    made = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(made.weight, number)
    return made


def middle(number):
    """An array whose repr leaves the number out."""
    return numpy.insert(numpy.zeros(2000), 1000, number)


MAKERS = {
    "a module's size": lambda n: torch.nn.Linear(4, n, device="meta"),
    "a module's weights": layer,
    "a module's setting": lambda n: torch.nn.Dropout(n / 10),
    "a Python module": module,
    "a library's module": lambda n: (None, torch, numpy)[n],
    "an array": middle,
    "an array's last digits": lambda n: numpy.array([1 + n * 1e-12]),
    "a tensor": lambda n: torch.full((2, 2), n, dtype=torch.bfloat16).t(),
    "a sparse tensor": lambda n: (torch.eye(2) * n).to_sparse(),
    "a tensor's attribute": lambda n: having(torch.ones(()), scale=n),
    "a tie": lambda n: [(one := torch.ones(1)), one if n == 1 else one.clone()],
    "torch's generator": lambda n: torch.Generator().manual_seed(n),
    "NumPy's generator": numpy.random.default_rng,
    "Python's generator": random.Random,
    "a closure": lambda n: lambda: n,
    "a default": lambda n: lambda *, scale=n: scale,
    "a global": lambda n: module(n).scale,
    "a function's attribute": lambda n: having(lambda: 0, scale=n),
    "a wrapper": lambda n: functools.wraps(torch.nn.functional.relu)(lambda: n),
    "a partial": lambda n: having(functools.partial(max, n), note=0),
    "a built-in method": lambda n: {"scale": n}.get,
    "a class": lambda n: type("Settings", (), {"scale": n}),
    "a class's property": lambda n: type("Settings", (), {"scale": property(lambda _: n)})(),
    "a private slot": Slotted,
    "a dictionary's attribute": lambda n: having(Noted(a=1), scale=n),
    "a dictionary's default": lambda n: collections.defaultdict((None, int, float)[n]),
    "a set": lambda n: {"a", (n,), frozenset("bc")},
}


@pytest.mark.parametrize("kind", MAKERS)
def test_values_have_the_same_text_only_if_they_are_equal(kind):
    make = MAKERS[kind]
    assert spell(make(1)) == spell(make(1)) != spell(make(2))


class Closed:
    def __getstate__(self):
        raise OSError("it is closed")


@pytest.mark.parametrize("value", [(n for n in [1]), threading.Lock(), memoryview(b""), Closed()])
def test_what_hides_its_state_is_refused_by_name(value):
    with pytest.raises(ValueError, match=r"settings\.hidden cannot be compared"):
        spell({"settings": having(Plain(), hidden=value)})


@pytest.fixture
def claim(source):
    reference.save_file({"w": torch.ones(1)}, source / "model.safetensors")
    return lambda: Claim(Checkpoint(source), "label", "key", "cpu")


def test_a_file_that_is_rewritten_with_its_old_time_has_another_version(tmp_path):
    file = tmp_path / "shard"
    file.write_text("old")
    before, times = versions_of([file]), file.stat()
    while file.stat().st_ctime_ns == times.st_ctime_ns:
        file.write_text("new")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert versions_of([file]) != before


def empty(inputs=4, **attributes):
    return having(torch.nn.Linear(inputs, 4, bias=False, device="meta"), **attributes)


def publish(claim, model, load=lambda _: None):
    with claim() as claimed:
        snapshot = Snapshot(model)
        torch.utils.swap_tensors(model.weight, torch.nn.Parameter(torch.eye(4)))
        load(model)
        snapshot.publish(claimed)


def test_what_loading_sets_on_plain_objects_is_replayed(claim):
    def made():
        deep = having(Plain(), inner=[types.SimpleNamespace(scale=1, gone=1)])
        return empty(deep=deep, noted=Noted(), untouched=Slotted(deep), lock=threading.Lock())

    def load(model):
        model.deep.inner[0].scale = model.noted.scale = torch.tensor(5)
        del model.deep.inner[0].gone

    publish(claim, made(), load)
    model = made()
    deep = model.deep
    with claim() as claimed:
        replay(claimed, model)
    assert model.deep is deep and vars(deep.inner[0]) == {"scale": 5} and model.noted.scale == 5
    assert torch.equal(model.weight, torch.eye(4))


@pytest.mark.parametrize(
    "state, change",
    [
        (Slotted(1), lambda state: state.__init__(2)),
        (numpy.zeros(3), lambda state: state.fill(1)),
        (collections.deque(), lambda state: state.append(1)),
        ({(0, 1): Plain()}, lambda state: having(state[0, 1], scale=2)),
        ({Plain()}, lambda state: having(*state, scale=2)),
        (functools.partial(max, Plain()), lambda state: having(*state.args, scale=2)),
    ],
)
def test_a_change_that_cannot_be_replayed_is_refused(claim, state, change):
    with pytest.raises(ValueError, match=r"cannot be shared: loading changes the \w+ in state$"):
        publish(claim, empty(state=state), lambda model: change(model.state))


@pytest.mark.parametrize(
    "model, words",
    [
        (empty(8), r"weight of torch.float32 \[4, 8\] where .* had weight of .* \[4, 4\]"),
        (empty().half(), "weight of torch.float16"),
        (torch.nn.Linear(4, 4, device="meta"), "bias of .* where the publisher had nothing"),
        (torch.nn.Embedding(4, 4, device="meta"), "class Embedding"),
    ],
)
def test_a_model_of_another_form_is_refused_and_left_empty(claim, model, words):
    publish(claim, empty())
    with claim() as claimed, pytest.raises(ValueError, match=words):
        replay(claimed, model)
    assert model.weight.is_meta
