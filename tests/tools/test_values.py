"""weightfsctl diff and check --values."""

import json

import pytest

torch = pytest.importorskip("torch")
import numpy as np  # noqa: E402
import stwriter  # noqa: E402
from rawfiles import gguf_file  # noqa: E402
from safetensors.torch import save_file  # noqa: E402


@pytest.fixture(params=["direct", "mounted"])
def seen(request, source):
    """seen() is the directory that holds the checkpoints: the source, or a mount's tensors/."""
    if request.param == "direct":
        return lambda: source
    return lambda: request.getfixturevalue("mount")(source) / "tensors"


def differences(weightfsctl, *arguments, status=1):
    return json.loads(weightfsctl("diff", "--json", *arguments, status=status).stdout)[
        "differences"
    ]


def test_diff_names_what_a_fine_tune_changed_worst_first(source, seen, weightfsctl):
    torch.manual_seed(0)
    base = {n: torch.randn(300, 200).bfloat16() for n in ["same", "little", "much", "shape", "old"]}
    tuned = {name: tensor.float() for name, tensor in base.items()}
    tuned["little"] += torch.randn(300, 200) / 1000
    tuned["much"] += torch.randn(300, 200) / 10
    tuned["shape"] = tuned["shape"].t()
    tuned["new"] = tuned.pop("old")
    save_file(base, source / "a.safetensors")
    torch.save({"state_dict": tuned}, source / "b.ckpt")
    top = seen()
    arguments = top / "a.safetensors", top / "b.ckpt", "--strip-prefix", "state_dict."

    found = differences(weightfsctl, *arguments)
    assert [(d["name"], d["kind"]) for d in found] == [
        ("old", "only_in_a"), ("new", "only_in_b"), ("shape", "shape"),
        ("much", "values"), ("little", "values"), ("same", "dtype"),
    ]  # fmt: skip
    for d in found[3:]:
        a, b = base[d["name"]].double(), tuned[d["name"]].double()
        assert d["relative_l2"] == pytest.approx(float((b - a).norm() / a.norm()), rel=1e-9)
        assert d["largest_error"] == float((b - a).abs().max())
    lines = weightfsctl("diff", *arguments, status=1).stdout.splitlines()
    assert lines[2] == "shape: shape [300,200] against [200,300], dtype BF16 against F32"
    assert lines[-1] == "1 equal in value, 5 different"


def test_diff_exits_0_when_only_formats_and_dtypes_differ(source, weightfsctl):
    block = np.float16(0.5).tobytes() + np.arange(32, dtype=np.int8).tobytes()
    (source / "a.gguf").write_bytes(gguf_file([("tensor", [32], 8, 0)], data=block))
    np.save(source / "b.npy", np.arange(32) / 2)
    found = differences(weightfsctl, source / "a.gguf", source / "b.npy", status=0)
    assert [(d["kind"], d["a"]["dtype"], d["b"]["dtype"]) for d in found] == [
        ("dtype", "Q8_0", "F64")
    ]


@pytest.mark.parametrize(
    ("a", "b", "largest"),
    [
        ([np.nan, np.inf, 0.0], [np.nan, np.inf, -0.0], None),
        ([1.0], [np.nan], "Infinity"),
        ([2**62], [2**62 + 1], 1),
        ([1e300], [-1e300], 2e300),
        ([1 + 1j], [4 + 5j], 5),
    ],
)
def test_diff_is_exact_at_the_edges(source, weightfsctl, a, b, largest):
    np.save(source / "a.npy", a)
    np.save(source / "b.npy", b)
    found = differences(weightfsctl, source / "a.npy", source / "b.npy", status=int(bool(largest)))
    assert [d["largest_error"] for d in found] == ([largest] if largest else [])


def test_diff_compares_tensors_without_a_decoder_by_their_bytes(source, weightfsctl):
    for seed, file in enumerate(["a.sft", "b.sft"]):
        tensors = {
            "same": stwriter.tensor("F6_E2M3"),
            "other": stwriter.tensor("F6_E2M3", seed=seed),
        }
        stwriter.write(source / file, tensors)
    found = differences(weightfsctl, source / "a.sft", source / "b.sft")
    assert [(d["name"], d["kind"]) for d in found] == [("other", "incomparable")]


def test_check_values_names_the_tensors_with_nan_or_infinity(source, seen, weightfsctl):
    late = torch.zeros(100000, dtype=torch.bfloat16)
    late[-2:] = torch.tensor([torch.nan, -torch.inf])
    torch.save({"fine": torch.ones(3), "late": late, "bits": torch.tensor([-1])}, source / "bad.pt")
    block = np.float16("inf").tobytes() + bytes([1] * 32)
    (source / "bad.gguf").write_bytes(gguf_file([("q", [32], 8, 0)], data=block))
    np.save(source / "good.npy", np.ones(3))
    top = seen()
    weightfsctl("check", top)
    weightfsctl("check", "--values", top / "good.npy")
    assert "  late: 1 NaN, 1 infinite\n" in weightfsctl("check", "--values", top, status=1).stdout
    report = json.loads(weightfsctl("check", "--values", "--json", top, status=1).stdout)
    assert {c["path"].rpartition("/")[2]: c["not_finite"] for c in report["checkpoints"]} == {
        "bad.gguf": [{"name": "q", "nan": 0, "infinite": 32}],
        "bad.pt": [{"name": "late", "nan": 1, "infinite": 1}],
        "good.npy": [],
    }


def test_no_tensors_are_no_success(source, weightfsctl):
    torch.save({"step": 100}, source / "a.pt")
    assert "no tensors" in weightfsctl("diff", source / "a.pt", source / "a.pt", status=1).stderr
    assert "no tensors" in weightfsctl("stats", source / "a.pt", status=1).stderr
