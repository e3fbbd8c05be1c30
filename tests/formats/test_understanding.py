"""A layer is dequantised only if its settings and all its tensors are understood."""

import json

import pytest
from derivations import derive, derived, load
from package import assert_same, need

torch, gguf = need("torch"), need("gguf")
import numpy as np  # noqa: E402
import test_gguf  # noqa: E402
from oracles import load_npy, refusal  # noqa: E402
from quantised import E4M3, awq, fp8, gptq, marker, octets, under  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

ALL = {"dequantize": "*", "to": "F32"}
torch.manual_seed(0)
TWO = torch.tensor(2.0)
BY_TENSOR = {"weight": fp8(256, 256), "weight_scale": TWO}
BY_BLOCK = {"weight": fp8(256, 256), "weight_scale_inv": torch.rand(2, 2)}
MXFP4 = {"weight": octets(8, 32), "weight_scale": octets(8, 2, low=120, high=130)}
PACKED_MXFP4 = {"weight_packed": MXFP4["weight"], "weight_scale": MXFP4["weight_scale"]}
NVFP4 = {"weight": octets(128, 32), "weight_scale": fp8(128, 4), "weight_scale_2": TWO}
GPT_OSS = {"up_blocks": octets(2, 8, 2, 16), "up_scales": octets(2, 8, 2, low=120, high=130)}
WORDS = torch.randint(1 << 31, (4, 32), dtype=torch.int32).view(torch.uint32)
MLX = {"weight": WORDS, "scales": torch.rand(4, 4), "biases": torch.rand(4, 4)}
GPTQ, _, GPTQ_CONFIG = gptq(4)
SYMMETRIC = gptq(4, shuffled=False, zeros=torch.full((4, 96), 8))[0]
AWQ = awq()[0]
FP8_CONFIG = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def store(directory, parts, files):
    """The layer `l`, with FILES beside it. A key that is no file's name is config.json's."""
    directory.mkdir()
    tensors = {name.removeprefix("l./"): t for name, t in under("l", parts).items()}
    files = dict(files)
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()},
        directory / "model.safetensors",
        files.pop("metadata", None),
    )
    model = {key: files.pop(key) for key in list(files) if not key.endswith(".json")}
    for name, content in (files | ({"config.json": model} if model else {})).items():
        (directory / name).write_text(json.dumps(content))
    return derive(
        directory.parent / f"{directory.name}-edit.safetensors", {"add": directory.name}, ALL
    )


def config(settings=(), **more):
    return {"quantization_config": dict(settings) | more}


def compressed(weights, **more):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return config(quant_method="compressed-tensors", config_groups=groups, **more)


def quark(**weight):
    layer = {"weight": weight, "bias": None, "input_tensors": {"dtype": "fp8_e4m3"}}
    export = {"pack_method": "reorder", "weight_format": "real_quantized", "kv_cache_group": []}
    return config(quant_method="quark", global_quant_config=layer, export=export, exclude=["head"])


def modelopt(algorithm, **more):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["head"]}
    producer = {"name": "modelopt", "version": "0.29.0"}
    return {"hf_quant_config.json": {"producer": producer, "quantization": settings | more}}


def preset(name, compression):
    library = need("compressed_tensors.quantization")
    groups = {"group_0": library.preset_name_to_scheme(name, ["Linear"])}
    settings = library.QuantizationConfig(config_groups=groups, format=compression)
    more = {"sparsity_config": {}, "transform_config": {}, "version": "0.21.0"}
    return config(settings.model_dump(mode="json"), **more)


def written_by(name, **arguments):
    return config(getattr(need("transformers"), name)(**arguments).to_dict())


AUTOGPTQ = {"bits": 4, "group_size": 64, "damp_percent": 0.01, "desc_act": False, "sym": True}
AUTOGPTQ |= {"true_sequential": True, "model_name_or_path": None, "model_file_base_name": "model"}
GPTQMODEL = AUTOGPTQ | {"quant_method": "gptq", "checkpoint_format": "gptq", "lm_head": False}
GPTQMODEL |= {"pack_dtype": "int32", "meta": {"quantizer": ["gptqmodel:2.2.0"], "mse": 0.0}}
ACTIVATIONS = {"bias": torch.ones(256), "input_scale": TWO, "k_scale": TWO}
MIXED = {"l": {"quant_algo": "NVFP4", "group_size": 16}, "m": {"quant_algo": "FP8"}}

# The layer, what describes it, and the least that is needed to decode it.
KNOWN = {
    "DeepSeek": lambda: (
        BY_BLOCK, config(FP8_CONFIG, activation_scheme="dynamic", fmt="e4m3", scale_fmt="ue8m0"), {}
    ),
    "DeepSeek's experts": lambda: (MXFP4, config(FP8_CONFIG), {}),
    "Qwen": lambda: (
        BY_BLOCK, {"text_config": config(FP8_CONFIG, modules_to_not_convert=["lm_head"])}, {}
    ),
    "Python's constants": lambda: (
        BY_BLOCK,
        config(FP8_CONFIG) | {"a": [-np.inf, np.inf, np.nan, 10**30], "b": 'NaN \\" Infinity'},
        {},
    ),
    "transformers' FP8": lambda: (BY_BLOCK, written_by("FineGrainedFP8Config"), {}),
    "metadata that only label": lambda: (
        BY_TENSOR, {"metadata": {"quantized_by": "a script", "quantization": "FP8"}}, {}
    ),
    "FBGEMM": lambda: (BY_TENSOR, written_by("FbgemmFp8Config"), {}),
    "gpt-oss": lambda: (GPT_OSS, written_by("Mxfp4Config", modules_to_not_convert=["head"]), {}),
    "static FP8": lambda: (BY_TENSOR | ACTIVATIONS, preset("FP8", "float-quantized"), {}),
    "FP8 by block": lambda: (BY_BLOCK, preset("FP8_BLOCK", "float-quantized"), {}),
    "packed MXFP4": lambda: (PACKED_MXFP4, preset("MXFP4", "mxfp4-pack-quantized"), {}),
    "packed NVFP4": lambda: (
        {"weight_packed": NVFP4["weight"], "weight_scale": NVFP4["weight_scale"],
         "weight_global_scale": TWO, "input_global_scale": TWO},
        preset("NVFP4", "nvfp4-pack-quantized"), {},
    ),
    "NVIDIA's NVFP4": lambda: (NVFP4 | {"input_scale": TWO}, modelopt("NVFP4", group_size=16), {}),
    "NVIDIA's mixture": lambda: (NVFP4, modelopt("MIXED_PRECISION", quantized_layers=MIXED), {}),
    "Quark": lambda: (MXFP4, quark(dtype="fp4", qscheme="per_group", group_size=32), {}),
    "ComfyUI's FP8": lambda: (
        BY_TENSOR | {"comfy_quant": marker('{"format": "float8_e4m3fn"}')}, {}, {}
    ),
    "AutoGPTQ": lambda: (SYMMETRIC, {"quantize_config.json": AUTOGPTQ}, config()),
    "GPTQModel": lambda: (
        SYMMETRIC, config(GPTQMODEL) | {"quantize_config.json": GPTQMODEL}, config()
    ),
    "GPTQModel's exceptions": lambda: (
        SYMMETRIC, config(GPTQMODEL, bits=8, dynamic={"+:l": {"bits": 4}, "-:m": {}}), config()
    ),
    "transformers' GPTQ": lambda: (GPTQ, written_by("GPTQConfig", bits=4, group_size=64), config()),
    "the format in a sibling": lambda: (
        GPTQ,
        config(quant_method="gptq") | {"quantization_config.json": {"format": "gptq_v2"}},
        config(checkpoint_format="gptq_v2"),
    ),
    "transformers' AWQ": lambda: (AWQ, written_by("AwqConfig", group_size=64), {}),
    "AutoAWQ": lambda: (
        AWQ | {"/act.scales": torch.ones(256)},
        {"quant_config.json": {"q_group_size": 64, "w_bit": 4, "version": "GEMM"}},
        {},
    ),
    "MLX, converted from FP8": lambda: (
        MLX,
        config(FP8_CONFIG) | {"quantization": {"bits": 4, "group_size": 64, "a.gate": False}},
        config(bits=4, group_size=64),
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", KNOWN)
def test_the_settings_of_common_checkpoints_are_known(source, case):
    parts, files, least = KNOWN[case]()
    found = load(store(source / "described", parts, files))
    assert_same(found, load(store(source / "bare", parts, least)))
    assert {tensor.dtype for tensor in found.values()} == {torch.float32}


def with_zeros(zeros, version="gptq"):
    return gptq(4, version, zeros=zeros)[0]


INT4 = {"num_bits": 4, "type": "int", "group_size": 32}
FLOAT8 = {"num_bits": 8, "type": "float"}
ROTATED = {"config_groups": {"u": {"type": "hadamard"}}}
COMFY = {"comfy_quant": marker('{"format": "nvfp4"}')}
EIGHTS = torch.full((4, 96), 8)

# What the refusal says, the layer, and what describes it.
UNKNOWN = [
    ("if it needs none, cast it", {"weight": fp8(8, 8)}, {}),
    ("several tensors", BY_TENSOR | {"weight_scale_inv": TWO}, {}),
    ("zero point", BY_TENSOR | {"weight_zero_point": TWO}, {}),
    ("does not fit", BY_TENSOR | {"weight_scale": torch.ones(7)}, {}),
    ("blocks of l.weight_scale is", {"weight": fp8(192, 8), "weight_scale": torch.rand(2, 1)}, {}),
    ("blocks of l.weight_scale is", {"weight": fp8(768, 8), "weight_scale": torch.rand(8, 1)}, {}),
    ("bits and its group_size are in doubt", MLX, {}),
    ("zero points are in doubt", GPTQ, {}),
    ("lacks the scales and qzeros", {"qweight": GPTQ["qweight"]}, {}),
    # Settings, wherever they are.
    ("quant_method novel", BY_BLOCK, config(quant_method="novel")),
    ("quant_method novel", BY_TENSOR, {"text_config": config(quant_method="novel")}),
    ("quant_method novel", BY_TENSOR, {"metadata": {"quant_method": "novel"}}),
    ('"novel": 1', BY_BLOCK, config(FP8_CONFIG) | {"quantization_config.json": {"novel": 1}}),
    ('"novel": 1', BY_TENSOR, {"metadata": {"quantization_config": '{"novel": 1}'}}),
    ("quant_type", MXFP4, {"metadata": {"quant_type": "mxint4"}}),
    ("is_swizzled", NVFP4, {"metadata": {"is_swizzled": "true"}}),
    ("weight_scale_semantics", BY_BLOCK, config(FP8_CONFIG, weight_scale_semantics="inverse")),
    ("weight_block_size", BY_BLOCK, config(FP8_CONFIG, weight_block_size=[64, 64])),
    ("strategy", BY_BLOCK, compressed(FLOAT8 | {"strategy": "channel"})),
    ("transform_config", BY_TENSOR, compressed(FLOAT8, transform_config=ROTATED)),
    ("hadamard_size", BY_TENSOR, {"hadamard_size": 128}),
    ("NVFP4_AWQ", NVFP4, modelopt("NVFP4_AWQ")),
    ("group_size in hf_quant_config.json", NVFP4, modelopt("NVFP4", group_size=32)),
    ("another type", NVFP4, modelopt("FP8")),
    ("another type", PACKED_MXFP4, compressed(INT4)),
    ("mx_int", PACKED_MXFP4, config(quant_method="auto-round", data_type="mx_int")),
    ("int4", MXFP4, quark(dtype="int4")),
    ("ch_axis", BY_TENSOR, quark(ch_axis=1, dtype="fp8_e4m3", qscheme="per_channel")),
    ("quant_method in config.json is awq", GPTQ, config(quant_method="awq")),
    ("gemv", AWQ, config(quant_method="awq", version="gemv")),
    ("rotation", GPTQ, config(GPTQ_CONFIG, rotation="hadamard")),
    ("bits in config.json", GPTQ, config(GPTQ_CONFIG, bits=8)),
    ("group_size", GPTQ, config(GPTQ_CONFIG, group_size=128)),
    ("two formats", GPTQ, config(GPTQ_CONFIG) | {"quantize_config.json": {"format": "gptq_v2"}}),
    ("no packing_format", GPTQ, config(quant_method="auto-round", backend="auto_round:exllamav2")),
    ("packs 5 bits", gptq(5)[0], config(GPTQ_CONFIG)),
    ("mode", MLX, {"quantization": {"bits": 4, "group_size": 64, "mode": "ternary"}}),
    ("convrot", BY_TENSOR | {"comfy_quant": marker('{"format": "fp8", "convrot": true}')}, {}),
    ("int4", NVFP4 | {"comfy_quant": marker('{"format": "int4"}')}, {}),
    ("not valid JSON", NVFP4 | {"comfy_quant": marker("nvfp4")}, {}),
    ("padded", NVFP4 | COMFY | {"bias": torch.ones(120)}, {}),
    ("is modelopt", NVFP4 | COMFY, modelopt("NVFP4")),
    ("does not list it", NVFP4, {"metadata": {"_quantization_metadata": '{"layers": {}}'}}),
    # Zero points that belie the format, or that it cannot hold.
    ("stores 8 for each", with_zeros(EIGHTS + 1), config(GPTQ_CONFIG, sym=True)),
    ("stores 7 for each", with_zeros(EIGHTS - 1, "gptq_v2"), config(format="gptq_v2")),
    ("has one of 0", with_zeros(EIGHTS.index_fill(1, torch.tensor(90), 0)), config(GPTQ_CONFIG)),
    # Tensors beside the values.
    ("l.pre_quant_scale", NVFP4 | {"pre_quant_scale": torch.rand(64)}, {}),
    ("l.weight_scale_2", BY_TENSOR | {"weight_scale_2": TWO}, {}),
    ("l.input_scale", BY_TENSOR | {"input_scale": torch.rand(256)}, {}),
    ("l.rotation.weight", AWQ | {"rotation.weight": torch.eye(4)}, {}),
    ("divided by act.scales", AWQ | {"/act.scales": torch.rand(256)}, {}),
    ("rows of each expert", {"up": fp8(2, 8, 8), "up_scale": torch.rand(2, 8)}, {}),
    ("rows of each expert", {"up": fp8(2, 16, 8), "up_scale": torch.rand(2, 8, 1)}, {}),
    # Values of any type.
    ("does not know", {"weight": octets(8, 1), "weight.absmax": TWO}, {}),
    ("BF16 with scales", {"weight": torch.ones(8, 1).bfloat16(), "weight.absmax": TWO}, {}),
    ("F32 with scales", BY_TENSOR | {"weight": torch.ones(8, 8)}, {}),
    ("scales are missing", {"weight": octets(8, 8)}, {}),
    ("does not know", {"up": octets(2, 8, 8), "up_weight_scale": fp8(2, 8, 1)}, {}),
    ("does not know", {"codes": octets(8, 8).short(), "codebooks": torch.ones(4)}, {}),
    ("quant_method novel", {"cells": octets(8, 8).short()}, config(quant_method="novel")),
]


@pytest.mark.parametrize(("cause", "parts", "files"), UNKNOWN, ids=[case[0] for case in UNKNOWN])
def test_what_is_not_understood_is_refused_by_name(source, weightfsctl, cause, parts, files):
    message = refusal(weightfsctl, store(source / "base", parts, files))
    assert "step 2: tensor l." in message and cause in message
    warning = weightfsctl("stats", source / "base").stderr
    assert "scales are not applied to 1 tensor" in warning and cause in warning


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("parts", "step", "cause"),
    [
        (BY_TENSOR, {"cast": "*", "to": "F32"}, "cast it from F8_E4M3"),
        ({"weight": fp8(8, 8), "scale": TWO}, {"cast": "*", "to": "F32"}, "cast it from F8_E4M3"),
        (BY_TENSOR, {"cast": "*scale", "to": "F8_E4M3"}, "cast l.weight_scale"),
        (MXFP4, {"drop": "*scale"}, "scales are missing"),
        (AWQ, {"rename": "*.qweight", "to": "w"}, "scales are missing"),
        (BY_TENSOR | {"weight_scale_2": TWO}, {"drop": "*_2"}, "stored with l.weight_scale_2"),
        (BY_TENSOR | {"signs": TWO}, {"rename": "*signs", "to": "s"}, "stored with l.signs"),
        (GPTQ, {"drop": "*.g_idx"}, "stored with l.g_idx"),
    ],
)
def test_no_earlier_step_hides_a_part_of_a_layer(
    source, weightfsctl, parts, step, cause, is_nested
):
    steps = [step] if is_nested else [step, ALL]
    path = derived(source, under("l", parts), *steps, config=GPTQ_CONFIG if parts is GPTQ else None)
    if is_nested:
        path = derive(source / "outer.safetensors", {"add": path.name}, ALL)
    assert cause in refusal(weightfsctl, path)


def test_steps_that_hide_nothing_may_come_first(source):
    values = fp8(8, 8)
    tensors = {
        **under("plain", {"weight": values, "bias": TWO}),
        **under("odd", {"weight": values, "factor": TWO, "input_scale": TWO}),
        **under(
            "zero", {"weight": values, "weight_scale": TWO.half(), "weight_zero_point": TWO * 0}
        ),
        **under("one", {"weight": values.float(), "scale_weight": TWO / 2}),
        **under("norm", {"weight": torch.ones(8), "scale": TWO, "mask": octets(2, 2)}),
    }
    steps = [{"cast": "plain.*", "to": "F32"}, {"rename": "*.factor", "to": "*.weight_scale"}]
    steps += [{"drop": "*.input_scale"}, {"cast": "zero.weight_scale", "to": "F32"}, ALL, ALL]
    found = load(derived(source, tensors, *steps))
    expected = {name: t for name, t in tensors.items() if not name.startswith(("odd", "zero"))}
    expected |= {"odd.weight": values.float() * 2, "zero.weight": values.float() * 2}
    assert_same(found, expected | {"plain.weight": values.float()})


def test_a_g_idx_that_is_in_order_may_be_dropped(source):
    parts, expected, settings = gptq(4, shuffled=False)
    path = derived(source, under("l", parts), {"drop": "*.g_idx"}, ALL, config=settings)
    assert_same(load(path), {"l.weight": expected.float()})


def test_a_vector_of_scales_in_onnx_may_lie_along_either_axis(source, weightfsctl):
    onnx = need("onnx")
    tensors = [
        onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT8E4M3FN, [2, 2], b"8888", raw=True),
        onnx.numpy_helper.from_array(np.float32([1, 2]), "w_scale"),
    ]
    graph = onnx.helper.make_graph([], "g", [], [], tensors)
    onnx.save(onnx.helper.make_model(graph), source / "m.onnx")
    assert "axis" in refusal(weightfsctl, derive(source / "e.safetensors", {"add": "m.onnx"}, ALL))


def test_diff_compares_what_it_cannot_decode_by_its_bytes(source, weightfsctl):
    unknown = config(quant_method="novel")
    store(source / "a", BY_TENSOR, unknown)
    store(source / "b", BY_TENSOR | {"weight": BY_TENSOR["weight"].float().neg().to(E4M3)}, unknown)
    store(source / "codes", BY_TENSOR | {"weight": BY_TENSOR["weight"].float()}, unknown)
    assert "stored bytes" in weightfsctl("diff", source / "a", source / "a").stderr
    for other in "b", "codes":
        result = weightfsctl("diff", "--json", source / "a", source / other, status=1)
        assert [d["kind"] for d in json.loads(result.stdout)["differences"]] == ["incomparable"]


def test_diff_compares_fp8_without_scales_by_value(source, weightfsctl):
    store(source / "a", {"weight": BY_TENSOR["weight"]}, {})
    store(source / "b", {"weight": BY_TENSOR["weight"].float()}, {})
    assert "equal values" in weightfsctl("diff", source / "a", source / "b").stdout


def blocks(kind, *shape):
    """A tensor for test_gguf.write, and its values."""
    data = test_gguf.random_blocks(kind, int(np.prod(shape))).reshape(*shape, -1) & 0x3F
    return (kind, data), gguf.dequantize(data, gguf.GGMLQuantizationType[kind])


@pytest.mark.parametrize(
    ("name", "scales"), [("up.scale", [0.3]), ("up.weight.scale", [0.3]), ("up.scale", [0.3, 7])]
)
def test_nvfp4_in_gguf_has_its_scale_wherever_values_show(source, mount, weightfsctl, name, scales):
    tensor, codes = blocks("NVFP4", 2, 3)
    scales = np.float32(scales)
    path = test_gguf.write(source / "m.gguf", {"up.weight": tensor, name: scales})
    expected = codes * scales[:, None, None]
    edit = derive(source / "e.safetensors", {"add": "m.gguf"}, ALL)
    assert_same(load(edit), {"up.weight": torch.from_numpy(expected)})
    assert np.array_equal(load_npy(mount(source), "m.gguf", "up.weight"), expected)
    shown = json.loads(weightfsctl("cat", "--json", path, "up.weight").stdout)
    assert shown["values"] == expected.tolist()
    for flags, values in ([], expected), (["--raw"], codes):
        report = json.loads(weightfsctl("stats", "--json", *flags, path, "up.weight").stdout)
        assert report["tensors"][0]["max"] == pytest.approx(values.max())


def test_check_values_sees_what_nvfp4s_scale_does(source, weightfsctl):
    tensors = {"up.weight": blocks("NVFP4", 3)[0], "up.scale": np.float32([3e38])}
    path = test_gguf.write(source / "m.gguf", tensors)
    assert "up.weight: 0 NaN" in weightfsctl("check", "--values", path, status=1).stdout


def test_nvfp4_has_no_values_once_its_scale_is_dropped(source, weightfsctl):
    tensors = {"up.weight": blocks("NVFP4", 3)[0], "up.scale": np.float32([2])}
    test_gguf.write(source / "m.gguf", tensors)
    path = derive(source / "e.gguf", {"add": "m.gguf"}, {"drop": "*.scale"})
    assert "up.scale" in weightfsctl("cat", "--values", path, "up.weight", status=1).stderr


def test_other_types_in_gguf_have_their_scale_unless_it_is_gemmas_parameter(source):
    tensor, codes = blocks("Q8_0", 2, 3)
    scales = np.float32([0.3, 7])
    tensors = {"blk.0.ffn_down_exps.weight": tensor, "blk.0.ffn_down_exps.scale": scales}
    tensors |= {"up.weight": codes, "up.scale": scales[:1]}
    (source / "config.json").write_text(json.dumps(config(quant_method="of another model")))
    for architecture, factor in ("llama", scales[:, None, None]), ("gemma4", 1):
        test_gguf.write(
            source / "m.gguf",
            tensors,
            lambda w, a=architecture: w.add_string("general.architecture", a),
        )
        found = load(derive(source / "e.safetensors", {"add": "m.gguf"}, ALL))
        assert np.array_equal(found["blk.0.ffn_down_exps.weight"], codes * factor)
        assert np.array_equal(found["up.weight"], codes * scales[0])
        assert len(found) == 2 + (architecture == "gemma4")


@pytest.mark.parametrize(
    ("more", "key", "cause"),
    [
        ({"up.scale": np.float32([1, 2, 3])}, "a", "up.scale does not fit"),
        ({"up.scale": np.float32([2]), "up.weight.scale": np.float32([2])}, "a", "up.weight.scale"),
        ({"up.signs": np.float32([1])}, "a", "up.signs"),
        ({}, "prism.hadamard.version", "prism.hadamard.version"),
    ],
)
def test_blocks_that_are_not_understood_are_refused(source, weightfsctl, more, key, cause):
    tensors = {"up.weight": blocks("NVFP4", 3)[0]} | more
    path = test_gguf.write(source / "m.gguf", tensors, lambda writer: writer.add_uint32(key, 1))
    assert cause in refusal(weightfsctl, derive(source / "e.gguf", {"add": "m.gguf"}, ALL))
    if "up.scale" in more:
        assert (
            "not understood" in weightfsctl("cat", "--values", path, "up.weight", status=1).stderr
        )
