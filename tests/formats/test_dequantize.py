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
from oracles import assert_reads_anywhere  # noqa: E402
from quantised import E4M3, awq, fp8, gptq, marker, octets, under  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from transformers.integrations import finegrained_fp8, mxfp4  # noqa: E402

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
        tensors = under("l", parts)
        path = derived(source, tensors | others, step, config=config)
        assert_same(load(path), {name: expected} | others)
        assert_reads_anywhere(mount(source) / "tensors/out.safetensors" / name, raw(expected))

    return run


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
    own = {"bits": bits, "group_size": group, "mode": mode}
    check(tensors, expected, {"bits": 8, "group_size": 32, "l": own})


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
    parts, _, config = gptq(bits)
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


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 8])
@pytest.mark.parametrize(
    ("module", "packing"),
    [("qlinear_torch", "auto_round"), ("qlinear_torch_zp", "auto_round:auto_gptq")],
)
def test_gptq_as_auto_round_has_it(check, module, packing, bits):
    module = need(f"auto_round_extension.torch.{module}")
    layer = module.QuantLinear(bits, 64, 256, 96, False)
    linear = torch.nn.Linear(256, 96, bias=False)
    scales, zeros = torch.rand(96, 4).half() + 0.5, torch.randint(1, 1 << bits, (96, 4))
    codes = torch.randint(1 << bits, (96, 256)) - zeros.repeat_interleave(64, 1)
    linear.weight.data = codes * scales.float().repeat_interleave(64, 1)
    layer.device = "cpu"
    layer.pack(linear, scales, zeros, device="cpu")
    parts = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}
    config = {"quant_method": "auto-round", "packing_format": packing, "bits": bits, "sym": False}
    check(parts, layer(torch.eye(256).half()).T.half(), config)


@pytest.mark.parametrize(
    ("packing", "version"),
    [("auto_round", "gptq_v2"), ("auto_round:gptqmodel", "gptq_v2"), ("auto_round:gptq", "gptq")],
)
def test_auto_rounds_packing_says_how_zero_points_are_stored(check, packing, version):
    parts, expected, _ = gptq(4, version)
    config = transformers.AutoRoundConfig(group_size=64, sym=False, packing_format=packing)
    check(parts, expected, config.to_dict())


def test_comfy_nvfp4_is_torchaos_with_pairs_swapped_and_scales_in_tiles(check):
    nvfp4 = need("torchao.prototype.mx_formats.nvfp4_tensor")
    to_blocked = need("torchao.prototype.mx_formats.utils").to_blocked
    tensor = nvfp4.NVFP4Tensor.to_nvfp4(torch.randn(144, 96), per_tensor_scale=torch.tensor(0.0013))
    parts = {
        "weight": tensor.qdata << 4 | tensor.qdata >> 4,
        "weight_scale": to_blocked(tensor.scale.view(E4M3)).reshape(256, 8),
        "weight_scale_2": tensor.per_tensor_scale,
        "comfy_quant": marker('{"format": "nvfp4"}'),
    }
    check(parts, tensor.dequantize(torch.float32))


@pytest.mark.parametrize("told_by", ["marker", "dropped marker", "metadata", "short metadata"])
def test_comfy_mxfp8_is_known_by_its_marker_or_the_metadata(source, told_by):
    to_blocked = need("torchao.prototype.mx_formats.utils").to_blocked
    values, scales = fp8(128, 256), octets(128, 8, low=100, high=150)
    parts = {"weight": values, "weight_scale": to_blocked(scales).reshape(128, 8)}
    layers = {"l" if told_by == "short metadata" else "model.l": {"format": "mxfp8"}}
    metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
    if "marker" in told_by:
        parts["comfy_quant"], metadata = marker('{"format": "mxfp8"}'), None
    save_file(under("model.l", parts), source / "m.safetensors", metadata)
    steps = [{"rename": "model.l.*", "to": "k.*"}, {"dequantize": "*", "to": "F32"}]
    if "marker" in told_by:
        steps.insert(0 if "dropped" in told_by else 2, {"drop": "*.comfy_quant"})
    path = derive(source / "e.safetensors", {"add": "m.safetensors"}, *steps)
    assert_same(load(path), {"k.weight": by_transformers(values, scales, torch.float32)})


@pytest.mark.parametrize("shape", [(128, 128), (160, 352)])
def test_comfy_as_comfy_kitchen_has_it(source, shape):
    kitchen = need("comfy_kitchen.backends.eager.quantization")
    factor = torch.tensor(0.0013)
    pairs, pair_scales = kitchen.quantize_nvfp4(torch.randn(shape), factor)
    codes, code_scales = kitchen.quantize_mxfp8(torch.randn(shape))
    tensors = under("a", {"weight": pairs, "weight_scale": pair_scales, "weight_scale_2": factor})
    tensors |= under("b", {"weight": codes, "weight_scale": code_scales.view(torch.uint8)})
    tensors["a.comfy_quant"] = marker('{"format": "nvfp4"}')
    tensors["b.comfy_quant"] = marker('{"format": "mxfp8"}')
    expected = {
        "a.weight": kitchen.dequantize_nvfp4(pairs, factor, pair_scales, torch.float32),
        "b.weight": kitchen.dequantize_mxfp8(codes, code_scales, torch.float32),
    }
    assert_same(load(derived(source, tensors, {"dequantize": "*", "to": "F32"})), expected)


def test_a_group_that_does_not_exist_fails_the_read(source):
    parts, _, config = gptq(4)
    parts["g_idx"][77] = 4
    tensors = under("l", parts)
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
