"""The step `average`, against the same sum in torch."""

import pytest
from derivations import derive, load
from package import assert_same, eventually, need, raw

torch = need("torch")
from operands import save, summed, write_combined  # noqa: E402
from oracles import assert_reads_anywhere, load_npy, refusal  # noqa: E402
from safetensors import safe_open  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn]


def averaged(top, models, **step):
    for number, model in enumerate(models):
        save(top / str(number), model)
    return derive(top / "out.safetensors", {"average": list(map(str, range(len(models))))} | step)


@pytest.mark.parametrize("weights", [None, [1, 0.7, -0.7]])
def test_every_type_is_summed_in_order_and_rounded_once(source, weights):
    torch.manual_seed(0)
    fixed = {"steps": torch.arange(70000), "mask": torch.tensor([True]), "none": torch.ones(0, 2)}
    models = [
        {str(dtype): torch.randn(33, 1021).to(dtype) for dtype in FLOATS}
        | {"mixed": torch.randn(99).to(FLOATS[i]), "wide": torch.randn(()).to(FLOATS[3 - i])}
        | {"zero": torch.tensor([-0.0, 0.0])}
        for i in range(3)
    ]
    path = averaged(
        source, [m | fixed for m in models], **({"weights": weights} if weights else {})
    )
    expected = {n: summed([m[n] for m in models], weights or [1 / 3] * 3) for n in models[0]}
    assert_same(load(path), expected | fixed)


def test_there_is_one_nan_on_every_processor(source):
    odd = torch.tensor([-1, 0x7FA00001, 0x7F800000] * 11, dtype=torch.int32).view(torch.float32)
    path = averaged(source, [{"w": odd}] * 2, weights=[1, -1])
    assert load(path)["w"].view(torch.int32).tolist() == [0x7FC00000] * 33


def test_formats_may_differ_and_the_first_gives_the_metadata(source, weightfsctl):
    w = torch.arange(12.0).reshape(3, 4)
    save_file({"w": w}, source / "a.safetensors", {"from": "a"})
    torch.save({"w": (3 * w).T.contiguous().T}, source / "b.pt")
    path = derive(
        source / "out", {"average": ["a.safetensors", "b.pt"]}, {"cast": "*", "to": "F16"}
    )
    weightfsctl("export", path, source / "out.safetensors")
    assert_same(load_file(source / "out.safetensors"), {"w": 2 * w.half()})
    assert safe_open(source / "out.safetensors", "pt").metadata()["from"] == "a"


def test_a_tensor_has_the_same_bytes_in_every_view_and_by_ranges(source, mount):
    expected = write_combined(source, rows=503)
    mounted = mount(source, "refresh=0.01")
    assert_same(load_file(mounted / "aligned/combined/model.safetensors"), expected)
    for name in "q.weight", "e.weight":
        assert_reads_anywhere(
            mounted / f"tensors/combined/model.safetensors/{name}", raw(expected[name])
        )
        found = load_npy(mounted, "combined/model.safetensors", name)
        assert found.tobytes() == raw(expected[name].float())
    (source / "new").write_text('{"peft_type": "IA3"}')
    (source / "new").rename(source / "adapter/adapter_config.json")
    eventually(lambda: "IA3" in (mounted.meta("combined/model.safetensors")["error"] or ""))


def test_a_mount_reads_no_operand_outside_its_source(source, tmp_path, mount):
    write_combined(tmp_path)
    save(source / "base", {"w": torch.ones(1)})
    derive(source / "averaged", {"average": ["base", "../first"]})
    derive(source / "merged", {"add": "base"}, {"merge": "../adapter"})
    mounted = mount(source)
    for name in "averaged", "merged":
        assert "outside the mount's SOURCE" in mounted.meta(name)["error"]


ONE = torch.ones(2)
FP8 = {"w": ONE.to(torch.float8_e4m3fn), "w_scale": torch.tensor(2.0)}


@pytest.mark.parametrize(
    ("models", "step", "cause"),
    [
        ([{"w": ONE}, {"w": ONE, "x": -ONE}], {}, "tensor x is in 1, but not in 0"),
        ([{"w": ONE, "x": -ONE}, {"w": ONE}], {}, "tensor x is in 0, but not in 1"),
        ([{"w": ONE}, {"w": ONE[None]}], {}, "tensor w: its shape in 1 is not"),
        ([{"w": ONE}, {"w": ONE.int()}], {}, "it is F32 in 0, but I32 in 1"),
        (
            [{"w": torch.arange(40000)}, {"w": torch.arange(40000) % 39999}],
            {},
            "differs in 0 and 1",
        ),
        ([FP8, FP8], {}, "0: w is quantised; `dequantize` it first"),
        ([{"w": ONE}], {"weights": [1, 2]}, "one for each of the 1 paths"),
        ([{"w": ONE}], {"weights": ["1"]}, '"weights" takes a list of numbers'),
        ([{"w": ONE}], {"weights": [1e39]}, "that float32 can hold"),
        ([{"w": ONE}], {"match": "*"}, 'the key "match" is unknown beside "average"'),
        ([], {}, "from 1 to 256 paths"),
        ([], {"average": "0"}, "takes a list"),
        ([], {"average": ["0"] * 257}, "from 1 to 256 paths"),
    ],
)
def test_what_does_not_agree_is_refused(source, weightfsctl, models, step, cause):
    assert cause in refusal(weightfsctl, averaged(source, models, **step))


def test_nested_averages_have_a_limit(source, weightfsctl):
    inner = averaged(source, [{"w": ONE}], average=["0"] * 32).name
    assert_same(load(derive(source / "fits", {"average": [inner] * 16})), {"w": ONE})
    assert "limit of 1024" in refusal(weightfsctl, derive(source / "e", {"average": [inner] * 32}))


def test_export_refuses_a_sum_that_overflows(source):
    with pytest.raises(OSError, match="tensor w holds 120000"):
        load(averaged(source, [{"w": torch.tensor([6e4]).half()}] * 2, weights=[1, 1]))
