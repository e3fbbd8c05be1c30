"""Scales that are separate tensors, against each scheme's own library."""

import importlib.util
import json
import runpy
import shutil
import types

import pytest
from derivations import derive, derived, load
from package import assert_same, logits, need, raw, save_model

torch, transformers = need("torch"), need("transformers")
from oracles import assert_reads_anywhere, refusal  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from transformers.integrations import finegrained_fp8, mxfp4  # noqa: E402

E4M3 = torch.float8_e4m3fn
NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
by_transformers = finegrained_fp8.Fp8Dequantize(None)._dequantize_one


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def check(source, mount):
    """Holds the tensor l.weight to EXPECTED, whole and at odd offsets."""

    def run(parts, expected, config=None, name="l.weight"):
        step = {"dequantize": "*", "to": NAMES[expected.dtype]}
        others = {"norm": torch.ones(3), "ids": torch.arange(3)}
        tensors = {f"l.{suffix}": tensor for suffix, tensor in parts.items()}
        path = derived(source, tensors | others, step, config=config)
        assert_same(load(path), {name: expected} | others)
        assert_reads_anywhere(mount(source) / "tensors/out.safetensors" / name, raw(expected))

    return run


def octets(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def fp8(*shape, dtype=E4M3):
    return (torch.randn(shape) * 40).to(dtype)


@pytest.mark.parametrize("dtype", NAMES, ids=NAMES.get)
@pytest.mark.parametrize(
    ("shape", "grid"),
    [((384, 256), (3, 2)), ((3, 128, 256), (3, 1, 2)), ((70, 96), (70, 3)), ((70, 33), (70, 1))],
)
def test_fp8_by_block_and_channel(check, shape, grid, dtype):
    values, scales = fp8(*shape), torch.rand(grid)
    check({"weight": values, "weight_scale_inv": scales}, by_transformers(values, scales, dtype))


@pytest.mark.parametrize("name", ["weight_scale", "scale_weight", "scale"])
@pytest.mark.parametrize("grid", [(), (1,), (301,)])
def test_fp8_by_tensor_and_by_a_vector(check, name, grid):
    values, scales = fp8(301, 301, dtype=torch.float8_e5m2), torch.rand(grid).bfloat16()
    expected = by_transformers(values, scales.reshape(-1, 1), torch.bfloat16)
    check({"weight": values, name: scales}, expected)


@pytest.mark.parametrize("config", [None, {"weight_block_size": [128, 128]}])
def test_fp8_whose_last_blocks_are_short(check, config):
    whole, scales = fp8(640, 384), torch.rand(5, 3)
    expected = by_transformers(whole, scales, torch.bfloat16)[:576, :301]
    check({"weight": whole[:576, :301], "weight_scale_inv": scales}, expected, config)


@pytest.mark.parametrize("kind", ["mxfp8", "mxfp4"])
def test_scales_that_are_powers_of_two(check, kind):
    values = fp8(33, 128) if kind == "mxfp8" else octets(33, 64).view(torch.int8)
    scales = octets(33, 4, low=100, high=150)
    expected = by_transformers(values, scales, torch.bfloat16)
    check({"weight": values, "weight_scale_inv": scales}, expected)


def test_mxfp4_of_gpt_oss(check):
    blocks, scales = octets(3, 70, 5, 16), octets(3, 70, 5, low=100, high=150)
    expected = mxfp4.convert_moe_packed_tensors(blocks, scales)
    check({"up_blocks": blocks, "up_scales": scales}, expected, name="l.up")


def test_nvfp4_as_torchao_has_it(check):
    nvfp4 = need("torchao.prototype.mx_formats.nvfp4_tensor")
    tensor = nvfp4.NVFP4Tensor.to_nvfp4(torch.randn(70, 96), per_tensor_scale=torch.tensor(0.0013))
    parts = {"weight": tensor.qdata, "weight_scale": tensor.scale.view(E4M3)}
    check(parts | {"weight_scale_2": tensor.per_tensor_scale}, tensor.dequantize(torch.float32))


def test_nvfp4_as_compressed_tensors_has_it(check):
    nvfp4 = need("compressed_tensors.compressors.nvfp4.base")
    scheme = need("compressed_tensors.quantization").preset_name_to_scheme("NVFP4", ["Linear"])
    parts = {"weight_packed": octets(70, 48), "weight_scale": fp8(70, 6).float().abs().to(E4M3)}
    parts["weight_global_scale"] = torch.tensor([771.3])
    check(parts, nvfp4.NVFP4PackedCompressor.decompress(parts, scheme)["weight"])


@pytest.mark.parametrize(
    ("mode", "bits", "group", "dtype"),
    [
        *[("affine", bits, 64, "float16") for bits in (2, 3, 4, 5, 6, 8)],
        ("affine", 4, 32, "bfloat16"),
        ("affine", 3, 128, "float32"),
        ("mxfp4", 4, 32, "bfloat16"),
        ("mxfp8", 8, 32, "bfloat16"),
        ("nvfp4", 4, 16, "bfloat16"),
    ],
)
def test_mlx(check, tmp_path, mode, bits, group, dtype):
    mx = need("mlx.core")
    values = mx.array(torch.randn(2, 35, 256).numpy()).astype(getattr(mx, dtype))
    parts = mx.quantize(values, group, bits, mode)
    arrays = dict(zip(("weight", "scales", "biases"), parts, strict=False))
    arrays["expected"] = mx.dequantize(*parts, group_size=group, bits=bits, mode=mode)
    mx.save_safetensors(str(tmp_path / "mlx.safetensors"), arrays)
    tensors = load_file(tmp_path / "mlx.safetensors")
    expected = tensors.pop("expected")
    check(
        tensors, expected, {"bits": 8, "group_size": 32, "l": {"bits": bits, "group_size": group}}
    )


def packed(numbers, bits):
    """Each row as one stream of bits in int32, the lowest first."""
    stream = (numbers[..., None] >> torch.arange(bits) & 1).reshape(len(numbers), -1, 32)
    return (stream << torch.arange(32)).sum(-1).to(torch.int32)


def integers(bits, inputs=256, outputs=96, groups=4):
    values = torch.randint(1 << bits, (inputs, outputs))
    return values, torch.randint(1 << bits, (groups, outputs)), torch.rand(groups, outputs).half()


def gptq(bits, version="gptq", shuffled=True, least_zero=0):
    values, zeros, scales = integers(bits)
    zeros = zeros.clamp(least_zero)
    groups = (torch.randperm(256) if shuffled else torch.arange(256)) // 64
    parts = {"qweight": packed(values.T, bits).T, "scales": scales, "g_idx": groups.int()}
    parts["qzeros"] = packed(zeros - int(version == "gptq"), bits)
    config = {"quant_method": "gptq", "checkpoint_format": version, "group_size": 64}
    return parts, (scales[groups] * (values - zeros[groups])).T, config


def awq():
    values, zeros, scales = integers(4)
    order = (torch.arange(0, 96, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    parts = {"qweight": packed(values[:, order], 4), "qzeros": packed(zeros[:, order], 4)}
    groups = torch.arange(256) // 64
    return parts | {"scales": scales}, (scales[groups] * (values - zeros[groups])).T


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq(check, bits, version):
    check(*gptq(bits, version))


def test_gptq_without_g_idx(check):
    parts, expected, config = gptq(4, shuffled=False)
    del parts["g_idx"]
    check(parts, expected, config)


def test_awq(check):
    check(*awq())


def archived(module):
    """Runs one file of a library that is no longer kept up, and pins an old transformers."""
    package, *rest = module.split("/")
    spec = importlib.util.find_spec(package)
    if spec is None:
        pytest.skip(
            f"{package} is missing: pip install --no-deps auto_gptq==0.7.1 autoawq==0.2.7.post3"
        )
    path = "/".join([spec.submodule_search_locations[0], *rest])
    return types.SimpleNamespace(**runpy.run_path(path))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_as_autogptq_has_it(check, bits):
    parts, _, config = gptq(bits, least_zero=1)
    layer = archived("auto_gptq/nn_modules/qlinear/qlinear_cuda.py").QuantLinear(
        bits, 64, 256, 96, False
    )
    layer.autogptq_cuda_available = False
    layer.load_state_dict(parts)
    check(parts, layer(torch.eye(256).half()).T, config)


def test_awq_as_autoawq_has_it(check):
    parts, _ = awq()
    utils = archived("awq/utils/packing_utils.py")
    check(parts, utils.dequantize_gemm(**parts, bits=4, group_size=64).T)


def doubts():
    values, one = fp8(384, 256), torch.ones(())
    words = torch.zeros(4, 32, dtype=torch.int32).view(torch.uint32)
    return {
        "if it needs none, cast it": {"weight": values},
        "several tensors": {"weight": values, "weight_scale": one, "weight_scale_inv": one + 1},
        "zero point": {"weight": values, "weight_scale": one, "weight_zero_point": one + 1},
        "does not fit": {"weight": values, "weight_scale": torch.ones(7)},
        "blocks of l.weight_scale is in doubt": {
            "weight": values[:192],
            "weight_scale": torch.ones(2, 2),
        },
        "bits and its group_size are in doubt": {
            "weight": words,
            "scales": torch.ones(4, 4),
            "biases": torch.ones(4, 4),
        },
        "zero points are in doubt": gptq(4)[0],
        "lacks the scales and qzeros": {"qweight": words.view(torch.int32)},
        "does not know": {"weight": octets(8, 1), "weight.absmax": one},
    }


@pytest.mark.parametrize("cause", doubts())
def test_a_scheme_in_doubt_is_refused_by_name(source, weightfsctl, cause):
    tensors = {f"l.{suffix}": tensor for suffix, tensor in doubts()[cause].items()}
    message = refusal(weightfsctl, derived(source, tensors, {"dequantize": "*", "to": "F16"}))
    assert "step 2: tensor l." in message and cause in message
    assert "scales are not applied to 1 tensor" in weightfsctl("stats", source / "base").stderr


def test_a_group_that_does_not_exist_fails_the_read(source):
    parts, _, config = gptq(4)
    parts["g_idx"][77] = 4
    tensors = {f"l.{suffix}": tensor for suffix, tensor in parts.items()}
    with pytest.raises(OSError, match="group"):
        load(derived(source, tensors, {"dequantize": "*", "to": "F16"}, config=config))


@pytest.fixture
def release(source):
    """A Llama in BF16 under base/, and in FP8 under fp8/."""
    save_model(source / "base", "llama", torch.bfloat16, hidden_size=256, intermediate_size=384)
    shutil.copytree(source / "base", source / "fp8")
    tensors = load_file(source / "base/model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        rows, columns = tensors[name].shape
        blocks = tensors[name].float().reshape(rows // 128, 128, columns // 128, 128)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = (blocks / scales).to(E4M3).reshape(rows, columns)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(tensors, source / "fp8/model.safetensors", {"format": "pt"})
    config = json.loads((source / "base/config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (source / "fp8/config.json").write_text(json.dumps(config))
    return tensors


def test_transformers_loads_a_renamed_and_dequantised_model(source, release, mount):
    odd = {f"language.{name}": tensor for name, tensor in release.items()}
    save_file(odd | {"visual.w": torch.ones(1)}, source / "odd.safetensors")
    steps = [{"add": "../odd.safetensors"}, {"drop": "visual.*"}]
    steps += [{"rename": "language.*", "to": "*"}, {"dequantize": "*", "to": "BF16"}]
    derive(source / "edit/model.safetensors", *steps)
    shutil.copy(source / "base/config.json", source / "edit")
    from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
    model, report = from_pretrained(mount(source) / "aligned/edit", output_loading_info=True)
    assert not any(report.values())
    config = transformers.FineGrainedFP8Config(dequantize=True)
    reference = from_pretrained(source / "fp8", quantization_config=config)
    assert torch.equal(logits(model), logits(reference))


def test_diff_and_stats_apply_scales_unless_told_not_to(source, release, weightfsctl):
    name = "model.layers.0.mlp.up_proj.weight"
    base = load_file(source / "base/model.safetensors")[name].double()
    scaled = by_transformers(release[name], release[f"{name}_scale_inv"], torch.float32).double()
    for flags, values in ([], scaled), (["--raw"], release[name].double()):
        result = weightfsctl("diff", "--json", *flags, source / "base", source / "fp8", status=1)
        report = json.loads(result.stdout)
        (found,) = [t for t in report["differences"] if t["name"] == name]
        assert found["relative_l2"] == pytest.approx(
            float((values - base).norm() / base.norm()), 1e-4
        )
        assert ("applied to 14 tensors" in result.stdout) == (not flags)
        report = json.loads(weightfsctl("stats", "--json", *flags, source / "fp8").stdout)
        (found,) = [t for t in report["tensors"] if t["name"] == name]
        assert found["max"] == pytest.approx(float(values.max()))
