"""weightfsctl stats, cat and ls --tree, against NumPy."""

import io
import json
import os
import pty
import subprocess

import pytest

np = pytest.importorskip("numpy")
ml_dtypes = pytest.importorskip("ml_dtypes")
import stwriter  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NAMES = {
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "int8": "I8",
    "int64": "I64",
    "uint64": "U64",
    "bool": "BOOL",
    "complex64": "C64",
}


def write(path, arrays):
    tensors = {
        n: stwriter.Tensor(NAMES[a.dtype.name], a.shape, a.tobytes()) for n, a in arrays.items()
    }
    return stwriter.write(path, tensors | {"odd": stwriter.tensor("F6_E2M3")})


@pytest.fixture
def output(build):
    def run(*arguments):
        return subprocess.check_output([build / "src/ctl/weightfsctl", *arguments])

    return run


def test_stats_agree_with_numpy(source, mount, weightfsctl):
    rng = np.random.default_rng(0)
    arrays = {
        "offset": rng.normal(1e6, 1e-3, 70001),
        "same": np.full(9, 0.1),
        "empty": np.zeros((0, 3)),
    }
    arrays |= {
        "int8": rng.integers(-128, 1, 999, np.int8),
        "bool": rng.random(50) < 0.3,
        "nan": np.full(3, np.nan),
    }
    for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float16, np.float32):
        for size in (1003, 4_300_001):
            array = rng.normal(0.5, 2, size)
            array[rng.integers(size, size=12)] = [0, -0.0, np.nan, np.inf, -np.inf, 0] * 2
            arrays[f"{np.dtype(dtype)}.{size}"] = array.astype(dtype)
    path = write(source / "m.safetensors", arrays)
    text = weightfsctl("stats", path, "--json").stdout
    mounted = mount(source)
    assert weightfsctl("stats", mounted, "--json").stdout == text.replace(
        str(source), f"{mounted}/tensors"
    )
    found = {tensor["name"]: tensor for tensor in json.loads(text)["tensors"]}
    assert found.pop("odd")["zeros"] is None
    assert found.keys() == arrays.keys()
    for name, array in arrays.items():
        values, s = array.astype(np.float64), found[name]
        finite = values[np.isfinite(values)]
        assert [s["zeros"], s["nan"], s["infinite"]] == [
            np.sum(f(values)) for f in (np.logical_not, np.isnan, np.isinf)
        ]
        if not finite.size:
            assert [s["min"], s["max"], s["mean"], s["std"], sum(s["histogram"])] == [None] * 4 + [
                0
            ]
            continue
        assert (s["min"], s["max"]) == (finite.min(), finite.max())
        assert (s["mean"], s["std"]) == pytest.approx((finite.mean(), finite.std()), rel=1e-7), name
        assert s["histogram"] == np.histogram(finite, 16)[0].tolist(), name


def test_stats_neither_overflow_nor_underflow(source, weightfsctl):
    path = write(
        source / "m.safetensors",
        {
            "huge": np.array([1.5e308, 1.5e308, -1.5e308, -1.5e308]),
            "tiny": np.array([3e-300, 1e-300]),
        },
    )
    huge, tiny, _ = json.loads(weightfsctl("stats", path, "--json").stdout)["tensors"]
    assert (huge["mean"], huge["std"], huge["histogram"][::15]) == (0, 1.5e308, [2, 2])
    assert (tiny["mean"], tiny["std"]) == pytest.approx((2e-300, 1e-300), rel=1e-12, abs=0)


def test_stats_print_a_line_for_each_match(source, weightfsctl):
    path = write(
        source / "m.safetensors",
        {"a.0": np.float32([0, 1, 1, np.nan]), "a.1": np.ones(1), "b[0]": np.ones(1)},
    )
    _, first, second = weightfsctl("stats", path, "a.*").stdout.splitlines()
    assert first.split() == ["0", "1", "0.6667", "0.4714", "1", "1", "0", "▄", "█", "a.0"]
    assert second.endswith(" a.1")
    assert weightfsctl("stats", path, "b[0]").stdout.endswith(" b[0]\n")
    assert "matches c*" in weightfsctl("stats", path, "c*", status=1).stderr


def printable(seed):
    rng = np.random.default_rng(seed)
    shapes = [
        (),
        (0, 2),
        (1,),
        (5,),
        (40,),
        (1001,),
        (3, 4),
        (2, 30),
        (7, 200),
        (2, 3, 4),
        (7, 7, 7, 3),
        (2, 1, 600),
    ]
    for number in range(150):
        shape = shapes[rng.integers(len(shapes))]
        dtype = np.dtype(list(NAMES)[rng.integers(2, len(NAMES))])
        scale = 10.0 ** rng.choice([0, 0, 0, -3, -5, 2, 4, 7, 9, 120])
        values = np.array(
            (rng.uniform(1, 9, shape) if number % 2 else rng.normal(size=shape)) * scale
        )
        values = np.array(values.round(rng.choice([0, 1, 3, 300 if scale < 1e8 else 0])))
        if dtype.kind == "c":
            values = np.array(values + 1j * rng.normal(size=shape).round(rng.choice([0, 2])))
        if values.size and dtype.kind in "fc" and number % 5 == 0:
            values.flat[0] = rng.choice([np.nan, np.inf, -np.inf, 0])
        yield f"t{number}", values.astype(dtype)


@pytest.mark.parametrize("seed", range(2))
def test_values_are_printed_as_numpy_prints_them(source, weightfsctl, seed):
    arrays = dict(printable(seed)) | {
        "wide": np.array([2**63 - 1, -(2**63)]),
        "top": np.array([2**64 - 1], np.uint64),
    }
    path = write(source / "m.safetensors", arrays)
    for name, array in arrays.items():
        assert weightfsctl("cat", path, name, "--values").stdout == f"{array!s}\n", array.dtype


def test_cat_gives_bytes_an_npy_or_json(source, mount, weightfsctl, output):
    array = np.random.default_rng(0).normal(size=(3, 2, 200_001)).astype(ml_dtypes.bfloat16)
    small = {
        "i": np.array([[2**63 - 1], [-5]]),
        "b": np.array(True),
        "c": np.complex64([1 + 2j]),
        "e": np.zeros(0),
    }
    path = write(source / "m.safetensors", {"a/b": array, "part": array[:, :, :7000]} | small)
    for top in (path, mount(source)):
        assert output("cat", top, "a/b") == output("cat", top, "a%2Fb") == array.tobytes()
        np.testing.assert_array_equal(
            np.load(io.BytesIO(output("cat", top, "a/b", "--npy"))), array.astype("f4"), strict=True
        )
    for name, values in {
        "part": array[:, :, :7000].astype("f4").tolist(),
        "i": small["i"].tolist(),
        "b": True,
        "c": [[1, 2]],
        "e": [],
    }.items():
        assert json.loads(output("cat", path, name, "--json"))["values"] == values
    assert "no tensor x" in weightfsctl("cat", path, "x", status=1).stderr
    assert "no decoder" in weightfsctl("cat", path, "odd", "--npy", status=1).stderr
    weightfsctl("cat", path, "b", "--npy", "--json", status=2)


def on_a_terminal(build, stream, *arguments):
    screen, terminal = pty.openpty()
    try:
        streams = {"stdout": subprocess.DEVNULL, stream: terminal}
        status = subprocess.run(
            [build / "src/ctl/weightfsctl", *arguments], **streams, check=False
        ).returncode
        os.write(terminal, b".")  # so that reading cannot block
        return status, os.read(screen, 1000)
    finally:
        os.close(screen)
        os.close(terminal)


def test_a_terminal_gets_values_and_a_progress_bar_and_never_bytes(source, build):
    path = write(source / "m.safetensors", {"w": np.float32([1, 2.5])})
    assert on_a_terminal(build, "stdout", "cat", path, "w")[1].startswith(b"[1.  2.5]\r\n")
    assert on_a_terminal(build, "stdout", "cat", path, "w", "--npy") == (1, b".")
    assert on_a_terminal(build, "stdout", "cat", path, "odd") == (1, b".")
    for arguments in (["stats", path], ["cat", path, "w"]):
        assert b"0%" in on_a_terminal(build, "stderr", *arguments)[1]


def test_a_tree_is_in_natural_order_with_layers_folded_and_sizes_summed(source, weightfsctl):
    tensors = {"head": (3,), "head.scale": (1,), "x10": (1,), "x9": (1,)}
    for layer in reversed(range(12)):
        tensors |= {
            f"model.layers.{layer}.mlp.{part}": (4 if layer == 3 else 2,) for part in ("up", "down")
        }
    path = stwriter.write(
        source / "m.safetensors", {n: stwriter.tensor("U8", s) for n, s in tensors.items()}
    )
    assert weightfsctl("ls", path, "--tree").stdout.splitlines() == [
        "       4 B  head  U8 [3]",
        "       1 B  └─ scale  U8 [1]",
        "      52 B  model.layers",
        "      44 B  ├─ 0-2,4-11.mlp (\u00d711)",
        "      22 B  │  ├─ down  U8 [2]",
        "      22 B  │  └─ up  U8 [2]",
        "       8 B  └─ 3.mlp",
        "       4 B     ├─ down  U8 [4]",
        "       4 B     └─ up  U8 [4]",
        "       1 B  x9  U8 [1]",
        "       1 B  x10  U8 [1]",
        "28 tensors, 58 B",
    ]
    tree = json.loads(weightfsctl("ls", path, "--tree", "--json").stdout)
    folded = tree["children"][1]["children"][0]
    assert (tree["tensors"], folded["name"], folded["repeats"], folded["size"]) == (
        28,
        "0-2,4-11.mlp",
        11,
        44,
    )


def test_a_tree_holds_every_tensor_whatever_its_name(source, weightfsctl):
    names = [
        "",
        ".",
        "a.",
        "a",
        "a..b",
        "a.01",
        "a.1",
        "a.1x",
        "\x1b",
        "d" + ".d" * 20000,
        "d" + ".d" * 20000 + ".e",
    ]
    path = stwriter.write(
        source / "m.safetensors", dict.fromkeys(names, stwriter.tensor("U8", (1,)))
    )

    def leaves(node, prefix):
        yield from [prefix[:-1]] if "dtype" in node else []
        for child in node["children"]:
            yield from leaves(child, f"{prefix}{child['name']}.")

    assert sorted(
        leaves(json.loads(weightfsctl("ls", path, "--tree", "--json").stdout), "")
    ) == sorted(names)
    assert "\x1b" not in weightfsctl("ls", path, "--tree").stdout
