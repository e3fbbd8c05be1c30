"""Under `run --share`, PyTorch programs use one copy of their weights, and cannot tell."""

import contextlib
import importlib.util
import os
import re
import signal

import pytest
from rig.fixtures import REAL
from rig.mount import eventually, has_ended
from rig.paths import MIB
from rig.replica import SHARE, Replica

pytestmark = [pytest.mark.unsanitized("they spend their time in torch"), pytest.mark.seconds(120)]
with_kernels = pytest.mark.skipif(not REAL, reason="the fake driver runs no kernels of torch's")

COMMANDS = (), SHARE, SHARE
SIZES = {"vocab_size": 1024, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
MAKE = """
import transformers
transformers.logging.disable_progress_bar()
torch.manual_seed(seed)
config = transformers.AutoConfig.for_model(family, **settings)
made = transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16)
made.save_pretrained(path, max_shard_size="600KB")
"""
TENSORS = """
import safetensors.torch
torch.manual_seed(seed)
made = {"w": torch.randn(512, 256), "b": torch.randn(256, 64).half(), "small": torch.ones(3)}
if path.endswith(".pt"):
    torch.save(made | {"turned": made["w"].t(), "rows": made["w"][256:]}, path)
else:
    safetensors.torch.save_file(made, path)
"""
LOAD_FILE = "import safetensors.torch; t = safetensors.torch.load_file(path, device=GPU)"
BY_MAP = "model = language_model(path, device_map=GPU)"
GROUPED = "model = language_model(path, device_map=GPU, experts_implementation='grouped_mm')"
CAST = "model = language_model(path, device_map=GPU, dtype=torch.float32)"


@pytest.fixture(scope="module")
def lasting(first_gpu):
    programs = [Replica(*command) for command in COMMANDS]
    yield programs
    for program in programs:
        program.kill()


@pytest.fixture
def programs(lasting, service):
    """One by itself, and two under --share."""
    for number, program in enumerate(lasting):
        if program.process.poll() is not None:  # so that one failure does not fail the rest
            lasting[number] = Replica(*COMMANDS[number])
    yield lasting
    for program in lasting:
        program.send(None)
    with contextlib.ExitStack() as stack:
        for program in lasting:
            stack.callback(lambda program=program: print(program.receive() or program.said()))
    eventually(lambda: service.holders() == [])


@pytest.fixture
def stock(programs):
    return programs[0]


@pytest.fixture
def first(programs):
    return programs[1]


@pytest.fixture
def second(programs):
    return programs[2]


@pytest.fixture
def start(programs):
    """Starts one more, for a test that ends it or changes it for good."""
    started = []

    def start(*arguments, command=SHARE):
        started.append(Replica(*command, arguments=arguments))
        return started[-1]

    yield start
    for program in started:
        program.kill()


@pytest.fixture
def make(stock, tmp_path):
    def make(family="llama", seed=0, **settings):
        path = tmp_path / f"{family}-{seed}"
        settings = SIZES | (HEADS if family != "rwkv" else {}) | settings
        stock(MAKE, path=path, family=family, seed=seed, settings=settings)
        return path

    return make


@pytest.fixture
def tensors(stock, tmp_path):
    stock(TENSORS, path=tmp_path / "model.safetensors", seed=0)
    return tmp_path / "model.safetensors"


def keys(service):
    return [copy["key"] and copy["key"].split()[0] for copy in service.resident()]


def agree(programs, code, **names):
    """The value of CODE, which is the same in each of them."""
    expected, *found = (program(code, **names) for program in programs)
    assert found == [expected] * len(found)
    return expected


@pytest.mark.parametrize(
    "family, code, key",
    [
        ("llama", BY_MAP, None),
        ("llama", "model = language_model(path, device_map='auto')", None),
        ("llama", "model = language_model(path).to(GPU)", None),
        ("llama", BY_MAP.replace(")", ", disable_mmap=True)"), "LlamaForCausalLM"),
        ("llama", CAST, "LlamaForCausalLM"),
        ("llama", "model = language_model(path).to(GPU, torch.float16)", "LlamaForCausalLM"),
        ("llama", "model = language_model(path).float().cuda()", "LlamaForCausalLM"),
        ("mixtral", GROUPED, "MixtralForCausalLM"),
        ("mixtral", "model = language_model(path).cuda()", "MixtralForCausalLM"),
    ],
)
def test_replicas_hold_one_copy_and_give_the_same_logits(
    programs, first, second, service, make, family, code, key
):
    agree(programs, f"{code}; [logits(model), digest(*model.parameters())]", path=make(family))
    assert first("shared(model)") == second("shared(model)") > 0.99
    assert keys(service) == [key] and service.holders() == sorted([first.pid, second.pid])
    assert service.status()["counters"]["loads"] == 1
    assert "not shared" not in first.said() + second.said()


@pytest.mark.parametrize("code", [BY_MAP, "model = language_model(path).cuda()"])
def test_a_later_replica_needs_room_for_no_whole_model(programs, stock, second, make, code):
    path = make("mixtral", num_hidden_layers=12)
    measured = f"""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    {code}
    torch.cuda.max_memory_allocated() - before
    """
    whole, _, peak = (program(measured, path=path) for program in programs)
    assert peak < whole / 5


def test_replicas_that_start_together_convert_into_one_copy(programs, service, make):
    path = make("mixtral")
    for program in programs:
        program.send(f"{BY_MAP}; [logits(model), shared(model) > 0.99]", path=path)
    (expected, _), *found = (program.receive() for program in programs)
    assert found == [[expected, True]] * 2 and keys(service) == ["MixtralForCausalLM"]


def test_a_model_that_is_cast_on_the_gpu_leaves_its_first_copy(programs, first, service, make):
    agree(programs, f"{BY_MAP}.half(); logits(model)", path=make())
    assert first("shared(model)") > 0.99
    eventually(lambda: [bool(c["key"]) for c in service.resident() if c["holders"]] == [True])


def test_a_model_that_needs_little_of_its_checkpoint_shares_only_that(programs, service, make):
    code = "model = language_model(path, device_map=GPU, num_hidden_layers=1); logits(model)"
    agree(programs, code, path=make(num_hidden_layers=8))
    assert keys(service) == ["LlamaForCausalLM"]


SMALL = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": 1024, "intermediate_size": 256, "pad_token_id": 0}
WORDS = "{'input_ids': torch.tensor([[1, 5, 9, 100, 7]])}"
BOTH = f"{WORDS} | {{'decoder_input_ids': torch.tensor([[1, 5]])}}"
PICTURE = "{'pixel_values': torch.linspace(0, 1, 3072).view(1, 3, 32, 32)}"
SOUND = "{'input_features': torch.ones(1, 80, 8), 'decoder_input_ids': torch.tensor([[1, 5]])}"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
WHISPER = {"decoder_layers": 1, "decoder_attention_heads": 2, "max_source_positions": 4}
ARCHITECTURES = {
    "gpt2": (SMALL | {"vocab_size": 1024}, WORDS),
    "bert": (TEXT, WORDS),
    "gemma2": (TEXT | HEADS, WORDS),
    "qwen3_moe": (TEXT | HEADS | EXPERTS, WORDS),
    "phi": (TEXT | HEADS, WORDS),
    "t5": (SMALL | {"vocab_size": 1024, "d_ff": 256, "num_decoder_layers": 1}, BOTH),
    "whisper": (TEXT | WHISPER, SOUND),
    "vit": (SMALL | {"image_size": 32, "intermediate_size": 256}, PICTURE),
    "resnet": ({"depths": [1], "hidden_sizes": [256], "layer_type": "basic"}, PICTURE),
}


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_other_architectures_stay_shared_through_a_step(programs, stock, second, tmp_path, family):
    settings, inputs = ARCHITECTURES[family]
    save = MAKE.replace("ForCausalLM", "").replace(".to(torch.bfloat16)", "")
    stock(save, path=tmp_path, family=family, seed=0, settings=settings)
    code = f"""
    import transformers
    model = transformers.AutoModel.from_pretrained(path, device_map=GPU)
    with torch.no_grad():
        result = model(**{{name: value.to(GPU) for name, value in ({inputs}).items()}})
    digest(result.last_hidden_state)
    """
    agree(programs, code, path=tmp_path)
    assert second("shared(model)") > 0.95


def test_a_quantised_model_is_shared(programs, first, second, service, make):
    pytest.importorskip("torchao")
    code = """
    import transformers
    from torchao.quantization import Int8WeightOnlyConfig
    how = transformers.TorchAoConfig(Int8WeightOnlyConfig())
    model = language_model(path, device_map=GPU, quantization_config=how)
    logits(model)
    """
    agree(programs, code, path=make(hidden_size=256))
    assert first("shared(model)") == second("shared(model)") > 0.95
    assert keys(service) == ["LlamaForCausalLM"]


@pytest.mark.parametrize(
    "product",
    [
        "torch._int_mm(x.to(torch.int8), w.view(torch.int8).t())",
        "torch._weight_int8pack_mm(x.bfloat16(), w.view(torch.int8), one.repeat(512).bfloat16())",
        pytest.param(
            "torch._scaled_mm(x.to(fp8), w.view(fp8).t(), one, one, out_dtype=torch.float32)",
            marks=with_kernels,
        ),
        pytest.param(
            "torch._weight_int4pack_mm(x.bfloat16(), w.view(torch.int32).view(128, 8, 32, 4), 256, "
            "one.repeat(4, 1024, 2).bfloat16())",
            marks=with_kernels,
        ),
    ],
)
def test_quantised_kernels_leave_their_weights_shared(programs, first, tensors, product):
    code = f"""
    {LOAD_FILE}
    w, x, one = t["w"], torch.ones(32, 1024).to(GPU), torch.ones(1).to(GPU)
    fp8 = torch.float8_e4m3fn
    digest({product})
    """
    agree(programs, code, path=tensors)
    assert first("shared([w])") == 1


@pytest.mark.parametrize(
    "load, key",
    [
        ("cls.from_pretrained(path).to(GPU)", None),
        ("cls.from_pretrained(path, device_map='cuda')", None),
        ("cls.from_pretrained(path, torch_dtype=torch.bfloat16).to(GPU)", "UNet2DModel"),
        ("cls.from_pretrained(path, torch_dtype=torch.bfloat16, device_map='cuda')", "UNet2DModel"),
    ],
)
def test_a_diffusion_pipeline_is_shared(programs, stock, first, service, tmp_path, load, key):
    pytest.importorskip("diffusers")
    save = """
    import diffusers
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[128], layers_per_block=1, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(path)
    """
    stock(save, path=tmp_path)
    code = f"""
    from diffusers import DiffusionPipeline as cls
    unet = {load}.unet
    with torch.no_grad():
        result = unet(torch.linspace(0, 1, 192).view(1, 3, 8, 8).to(GPU, unet.dtype), 3).sample
    digest(result)
    """
    agree(programs, code, path=tmp_path)
    assert first("shared(unet)") > 0.98 and keys(service) == [key]
    assert len(service.holders()) == 2


@pytest.mark.parametrize(
    "name, code",
    [
        ("a.safetensors", LOAD_FILE),
        (
            "a.safetensors",
            LOAD_FILE.replace(", device=GPU", "") + "; t = {n: t[n].to(0) for n in t}",
        ),
        ("a.pt", "t = torch.load(path, mmap=True, map_location=GPU)"),
        ("a.pt", "t = {name: t.cuda() for name, t in torch.load(path, mmap=True).items()}"),
    ],
)
def test_plain_tensors_are_shared(programs, stock, first, service, tmp_path, name, code):
    stock(TENSORS, path=tmp_path / name, seed=0)
    agree(programs, f"{code}; {{name: digest(t[name]) for name in t}}", path=tmp_path / name)
    assert first("shared(t.values())") > 0.99
    assert keys(service) == [None] and len(service.holders()) == 2
    # Views of one storage stay so, and tensors that were moved one by one do not become so.
    agree(programs, "t['w'].mul_(2); {name: digest(t[name]) for name in t}")


def test_a_module_of_the_programs_own_is_shared(programs, stock, first, service, tmp_path):
    build = "import safetensors.torch as st; model = torch.nn.Linear(512, 256)"
    stock(f"{build}; st.save_file(model.state_dict(), path)", path=tmp_path / "a.safetensors")
    code = f"{build}; model.load_state_dict(st.load_file(path)); digest(*model.cuda().parameters())"
    agree(programs, code, path=tmp_path / "a.safetensors")
    assert first("shared(model)") > 0.99 and keys(service) == ["Linear"]


def test_a_write_is_private_and_costs_one_tensor(programs, stock, first, second, tensors):
    before = agree(programs, f"{LOAD_FILE}; digest(*t.values())", path=tensors)
    assert agree([stock, first], "t['w'][3].add_(1); digest(*t.values())") != before
    assert first("[shared([t['w']]), shared([t['b']])]") == [0, 1]
    assert second("[digest(*t.values()), shared([t['w']])]") == [before, 1]


def test_a_write_on_another_stream_keeps_the_other_values(programs, first, tensors):
    agree(programs, LOAD_FILE, path=tensors)
    assert first("shared([t['w']])") == 1
    code = """
    other = torch.cuda.Stream()
    torch.cuda.synchronize()
    t["w"].data_ptr()
    with torch.cuda.stream(other):
        t["w"][0].copy_(torch.zeros(256))
        found = digest(t["w"])
    found
    """
    agree(programs, code, path=tensors)


def test_threads_may_be_the_first_to_write_to_one_tensor(stock, start, tmp_path):
    path, program = tmp_path / "model.safetensors", start()
    made = "{str(n): torch.randn(4, 1 << (19 if n < 8 else 14)) for n in range(200)}"
    stock(f"import safetensors.torch as st; st.save_file({made}, path)", path=path)
    agree([stock, program], LOAD_FILE, path=path)
    assert program("shared(t.values())") == 1
    code = """
    import concurrent.futures, threading
    together = threading.Barrier(4, timeout=20)
    def write(row):
        for tensor in t.values():
            together.wait()
            torch.Tensor.copy_(tensor[row, :8], torch.full([8], float(row)))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    digest(*t.values())
    """
    agree([stock, program], code)
    program.end()


def test_a_first_write_that_finds_no_memory_can_be_made_again(stock, start, tmp_path):
    path, program = tmp_path / "model.safetensors", start()
    stock(
        "import safetensors.torch as st; st.save_file({'w': torch.randn(8 << 20)}, path)", path=path
    )
    before = agree([stock, program], f"{LOAD_FILE}; digest(t['w'])", path=path)
    code = """
    import pytest
    torch.cuda.set_per_process_memory_fraction((8 << 20) / torch.cuda.mem_get_info()[1])
    for _ in range(3):
        with pytest.raises(torch.OutOfMemoryError):
            t["w"].data_ptr()
    torch.cuda.set_per_process_memory_fraction(1.0)
    [digest(t["w"]), shared([t["w"]])]
    """
    assert program(code) == [before, 1]
    assert agree([stock, program], "t['w'][:8].copy_(torch.ones(8)); digest(t['w'])") != before
    program.end()


def test_rwkv_writes_to_its_weights(programs, first, make):
    path = make("rwkv", rescale_every=1)
    agree(programs, f"{BY_MAP}; [logits(model), logits(model)]", path=path)
    assert 0.5 < first("shared(model)") < 0.95


@pytest.mark.parametrize(
    "arguments, key",
    [
        ("shared=True", None),
        ("shared=True, dtype=torch.float32", "RwkvForCausalLM"),
        ("shared=False", "RwkvForCausalLM"),
    ],
)
def test_a_model_from_our_own_function_may_write(stock, first, service, make, arguments, key):
    path = make("rwkv", rescale_every=1)
    expected = stock(f"{CAST if 'dtype' in arguments else BY_MAP}; logits(model)", path=path)
    code = f"""
    import transformers, weightfs
    model = weightfs.from_pretrained(transformers.RwkvForCausalLM, path, GPU, {arguments})
    [shared(model) > 0.99, logits(model), 0.5 < shared(model) < 0.95]
    """
    assert first(code, path=path) == [True, expected, True]
    assert keys(service) == [key] and service.holders() == [first.pid]


ON_REQUEST = """
import transformers, warnings, weightfs
transformers.logging.disable_progress_bar()
def ask(path, **arguments):
    cls = transformers.AutoModelForCausalLM
    return weightfs.from_pretrained(cls, path, GPU, shared=True, **arguments)
def warned(act):
    with warnings.catch_warnings(record=True) as found:
        act()
    return " ".join(str(each.message) for each in found)
torch.ones(2).to(GPU).cpu()
None
"""


def test_such_a_model_may_write_without_run(stock, start, service, make):
    """Torch has been at work before weightfs comes."""
    path, program = make("rwkv", rescale_every=1), start(command=())
    program(ON_REQUEST)
    for arguments in "", "dtype=torch.float32":
        stock(f"model = language_model(path, device_map=GPU, {arguments})", path=path)
        program(f"model, other = ask(path, {arguments}), ask(path, {arguments})", path=path)
        assert program("shared(model)") == 1
        before = program("digest(*other.parameters())")
        agree([stock, program], "[logits(model), logits(model)]")
        assert 0.5 < program("shared(model)") < 0.95
        assert program("[shared(other), digest(*other.parameters())]") == [1, before]
    assert set(keys(service)) == {None, "RwkvForCausalLM"}

    program("model = other = None; fixed = ask(path, writable=False)")
    address = "fixed.head.weight.data_ptr()"
    before = program(f"[shared(fixed), {address}]")
    code = """
    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph(keep_graph=True)):
            pass
    model = ask(path)
    [warned(capture), shared(model), warned(lambda: ask(path))]
    """
    of_graph, part, of_later_model = program(code)
    assert "now has its own copy: a CUDA graph" in of_graph and part == 0
    assert "is read-only, so a write to it is a CUDA error: a CUDA graph" in of_later_model
    assert program(f"[shared(fixed), {address}]") == before and before[0] == 0
    program.end()


def test_without_the_library_of_the_guards_such_a_model_is_read_only(start, make):
    program = start(command=())
    program(ON_REQUEST)
    program("from weightfs._cow import first_write; first_write.__file__ = '/absent/module.py'")
    said = program("warned(lambda: ask(path))", path=make())
    assert "is read-only" in said and "/absent/_first_write.so" in said


def test_the_quantised_weights_of_such_a_model_stay_where_they_are(first, make):
    if not importlib.util.find_spec("torchao"):
        pytest.skip("torchao is not installed")
    code = """
    from torchao.quantization import IntxWeightOnlyConfig
    model = ask(path, quantization_config=transformers.TorchAoConfig(IntxWeightOnlyConfig()))
    parts = inside(model.model.layers[0].mlp.up_proj.weight)
    [part.data_ptr() for part in parts]
    [shared([model.lm_head.weight]), {part.untyped_storage().resizable() for part in parts} == {0}]
    """
    first(ON_REQUEST)
    assert first(code, path=make()) == [1, True]


def test_training_ends_the_lease(programs, stock, first, second, service, make):
    before = agree(programs, f"{BY_MAP}; logits(model)", path=make())
    step = """
    words = torch.tensor([[1, 5, 9, 100, 7]]).to(GPU)
    model(words).logits.float().square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    logits(model)
    """
    assert agree([stock, first], step) != before == second("logits(model)")
    eventually(lambda: service.holders() == [second.pid])


@pytest.mark.parametrize(
    "write",
    [
        "torch._foreach_mul_([w], 2)",
        "torch._foreach_add_([w], [w], alpha=0.5)",
        "torch._foreach_copy_([w], [torch.ones_like(w)])",
        "torch.ops.aten._foreach_neg_.default(self=[w])",
        "torch.split_with_sizes_copy(torch.ones_like(w), [512], out=[w])",
        "w.grad = torch.ones_like(w); torch.optim.AdamW([w], fused=True).step()",
        "with torch.inference_mode(): torch._foreach_zero_([w[3]])",
        "torch.compile(lambda: torch._foreach_mul_([w], 2), backend='aot_eager')()",
    ],
)
def test_a_write_to_a_list_of_tensors_is_private(programs, stock, first, second, tensors, write):
    before = agree(programs, f"{LOAD_FILE}; w = t['w']; digest(w)", path=tensors)
    assert agree([stock, first], f"{write}\ndigest(w)") != before == second("digest(w)")
    assert first("[shared([w]), shared([t['b']])]") == [0, 1]


def test_a_merged_adapter_is_private(programs, stock, first, second, make):
    pytest.importorskip("peft")
    before = agree(programs, f"{BY_MAP}; logits(model)", path=make())
    merge = """
    import peft
    torch.manual_seed(1)
    how = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, how).merge_and_unload()
    logits(model)
    """
    assert agree([stock, first], merge) != before == second("logits(model)")
    assert 0.9 < first("shared(model)") < second("shared(model)")


def test_saving_copying_and_moving_are_as_ever(programs, first, make, tmp_path):
    agree(programs, f"{BY_MAP}; logits(model)", path=make())
    agree(programs, "digest(*model.state_dict().values())")
    assert first("shared(model)") > 0.99
    code = """
    import copy, io, pathlib, pickle
    twin = copy.deepcopy(model)
    twin.lm_head.weight.data.zero_()
    file, directory = io.BytesIO(), pathlib.Path(top, str(os.getpid()))
    torch.save(model.state_dict(), file)
    model.save_pretrained(directory)
    saved = file.getvalue(), (directory / "model.safetensors").read_bytes()
    again = pickle.loads(pickle.dumps(model))
    found = [logits(twin), logits(again), logits(model), logits(model.cpu())]
    found + [hashlib.sha256(data).hexdigest() for data in saved]
    """
    agree(programs, code, top=tmp_path)


def test_a_worker_process_gets_the_senders_own_tensor(stock, first, second, tensors):
    before = agree([first, second], f"{LOAD_FILE}; digest(t['w'])", path=tensors)
    send = """
    import torch.multiprocessing, multiprocessing.reduction
    multiprocessing.reduction.ForkingPickler.dumps(t["w"]).hex()
    """
    receive = """
    import pickle
    w = pickle.loads(bytes.fromhex(sent))
    found = digest(w), digest(w.add_(1))
    del w
    found
    """
    received, written = stock(receive, sent=first(send))
    assert received == before == second("digest(t['w'])") != written == first("digest(t['w'])")


def test_a_storage_can_be_resized(programs, tensors):
    code = f"""
    {LOAD_FILE}
    t["w"].resize_(600, 256)[512:] = 1
    storage = t["b"].untyped_storage()
    storage.resize_(0).resize_(t["b"].nbytes)
    digest(t["w"], t["b"].fill_(2))
    """
    agree(programs, code, path=tensors)


def test_compiling_gives_the_same_graphs(programs, first, make):
    code = f"""
    {GROUPED}
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    def convert(x):
        return torch.Tensor.to(x.cuda(), torch.float64)
    converted = torch.compile(convert, backend="eager", fullgraph=True)(torch.ones(2))
    graphs = []
    between = torch.compiler.disable(lambda x: x.to(torch.half), recursive=False)
    count = lambda graph, _: graphs.append(graph) or graph
    torch.compile(lambda x: between(x + 1) * 2, backend=count)(torch.ones(2))
    [logits(compiled), digest(converted), len(graphs)]
    """
    agree(programs[:2], code, path=make("mixtral", num_hidden_layers=1))


@with_kernels
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_gives_the_same_logits(stock, start, make, mode):
    code = f"""
    {BY_MAP}
    torch.compiler.reset()
    compiled = torch.compile(model, mode=mode)
    before = [logits(compiled) for _ in range(4)]
    model.lm_head.weight.data.mul_(2)
    [*before, logits(compiled)]
    """
    found = agree([stock, start()], code, path=make(num_hidden_layers=1), mode=mode)
    assert found[0] != found[-1]


@with_kernels
def test_a_graph_sees_a_later_write(stock, start, make):
    code = f"""
    {BY_MAP}
    layer, given = model.model.layers[0].mlp, torch.ones(4, 128, dtype=torch.bfloat16, device=GPU)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(given)
        with torch.cuda.graph(graph):
            result = layer(given)
    graph.replay()
    before = digest(result)
    layer.up_proj.weight.data.mul_(2)
    graph.replay()
    [before, digest(result)]
    """
    before, after = agree([stock, start()], code, path=make())
    assert before != after


def test_sentence_transformers_shares(programs, stock, second, service, tmp_path):
    if not importlib.util.find_spec("sentence_transformers"):
        pytest.skip("sentence-transformers is not installed")
    save = f"""{MAKE.replace("ForCausalLM", "")}
transformers.BertTokenizer({{word: n for n, word in enumerate(words)}}).save_pretrained(path)"""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "copy"]
    stock(save, path=tmp_path, family="bert", seed=0, settings=TEXT, words=words)
    code = """
    import sentence_transformers
    model = sentence_transformers.SentenceTransformer(path, device=GPU)
    digest(model.encode(["one copy"], convert_to_tensor=True))
    """
    agree(programs, code, path=tmp_path)
    assert second("shared(model)") > 0.9 and len(service.holders()) == 2


def test_arguments_of_a_move_keep_their_meaning(programs, stock, tmp_path):
    stock(TENSORS, path=tmp_path / "a.pt", seed=0)
    code = """
    w = torch.load(path, mmap=True)["w"]
    images = w.view(8, 64, 16, 16)
    moved = [
        w.to(GPU, copy=True), w.to(torch.ones(1).to(GPU)), w.to(GPU, torch.half), w[::2].to(GPU),
        w[1:].to(GPU), w.view(-1)[1:].to(GPU), w.cuda(0, True), w.t().to(GPU),
        w[:1].expand(99, -1).cuda(), w.t().to(GPU, memory_format=torch.contiguous_format),
        w.view(torch.cfloat).conj().to(GPU).imag, images.cuda(memory_format=torch.channels_last),
        w.to("cpu"), w.to(dtype=torch.half),
    ]
    with torch.device("meta"), torch.inference_mode():
        moved.append(w.to(GPU))
    moved += [torch.nn.Parameter(w).to(GPU), torch.vmap(lambda row: row.to(GPU))(w)]
    from torch.autograd import forward_ad
    with forward_ad.dual_level():
        moved.append(forward_ad.unpack_dual(forward_ad.make_dual(w, w * 2).cuda()).tangent)
    try:
        w.cuda("cpu")
    except RuntimeError as error:
        refusal = str(error)
    [refusal, *([digest(t), t.requires_grad, t.is_inference(), t.storage_offset()] for t in moved)]
    """
    agree(programs, code, path=tmp_path / "a.pt")


def test_subclasses_still_know_the_functions_that_they_override(programs):
    code = """
    seen, known = [], [torch.Tensor.to, torch.Tensor.cuda, torch._grouped_mm]
    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *rest, **named):
            seen.append(function in known and known.index(function))
    noting = torch.ones(2, 2).as_subclass(Noting)
    noting.to(GPU), noting.cuda(), torch._grouped_mm(noting, noting)
    # Its parameters have a list of the methods that they allow, from the time of torch's import.
    [*seen, str(torch.nn.LazyLinear(3).to(GPU).cuda().weight.device)]
    """
    assert agree(programs, code) == [0, 1, 2, "cuda:0"]


def test_bytes_that_the_program_has_changed_arrive_as_it_changed_them(programs, first, tensors):
    code = """
    import safetensors.torch
    t = safetensors.torch.load_file(path)
    t["w"][300, 7] = 5
    t = {name: tensor.to(GPU) for name, tensor in t.items()}
    digest(*t.values())
    """
    agree(programs, code, path=tensors)
    assert first("shared([t['w']])") == 0
    assert "changed those bytes itself" in first.said()


def test_a_mapping_of_a_replaced_file_gives_its_own_version(programs, stock, first, tensors):
    agree(programs, "import safetensors.torch as st; old = st.load_file(path)", path=tensors)
    agree(programs, "held = old['b'].to(GPU)")
    stock(TENSORS, path=tensors.with_name("new"), seed=1)
    tensors.with_name("new").replace(tensors)
    old, new = agree(
        programs, f"{LOAD_FILE}; [digest(old['w'].to(GPU)), digest(t['w'])]", path=tensors
    )
    assert old != new and first("shared(t.values())") > 0.99


def test_other_bytes_under_the_same_key_are_never_used(stock, first, second, service, make):
    path = make()
    first("model = language_model(path).to(GPU, torch.float32); None", path=path)
    code = """
    model = language_model(path)
    for weight in eval(which):
        weight.data.view(-1)[-1] = 9
    logits(model.to(GPU, torch.float32)), digest(*model.parameters())
    """
    agree([stock, second], code, path=path, which="[model.lm_head.weight]")
    assert 0.7 < second("shared(model)") < 0.9 and "differs from the copy" in second.said()
    agree([stock, second], code, which="model.parameters()")
    assert second("gc.collect(); shared(model)") == 0 and "has made other weights" in second.said()
    eventually(lambda: service.holders() == [first.pid])


@pytest.mark.parametrize("code", [BY_MAP, CAST])
def test_without_room_or_a_service_the_model_is_the_programs_own(stock, first, service, make, code):
    service.serve("gpu_limit=1M")
    agree([stock, first], f"{code}; logits(model)", path=make())
    assert first("shared(model)") == 0 and re.search("not shared: .*headroom", first.said())
    path = make(seed=1)
    lost = f"os.environ['WEIGHTFS_SOCKET'] = socket; {code}; os.environ.pop('WEIGHTFS_SOCKET')"
    agree([stock, first], f"{lost}; logits(model)", path=path, socket=path / "config.json/s")
    assert first("shared(model)") == 0 and f"not shared: {path}" in first.said()


def test_an_offloaded_model_takes_no_whole_copy(stock, first, service, make):
    code = """
    places = {"model": 0, "lm_head": "cpu"}
    model = language_model(path, device_map=places)
    logits(model)
    """
    agree([stock, first], code, path=make())
    assert service.resident() == [] and "spread over several devices" in first.said()


def test_tensors_that_are_dropped_at_once_stop_being_shared(stock, first, service, tensors):
    code = """
    import safetensors.torch
    w = safetensors.torch.load_file(path)["w"]
    [[digest(w.cuda()), shared([w.cuda()])] for _ in range(2)]
    """
    (expected, _), _ = stock(code, path=tensors)
    assert first(code, path=tensors) == [[expected, 1], [expected, 0]]
    assert "does not keep its tensors" in first.said()


@pytest.mark.parametrize("code", [BY_MAP, CAST])
def test_the_service_may_be_killed_while_a_model_is_used(programs, first, service, make, code):
    before = agree(programs, f"{code}; logits(model)", path=make())
    os.kill(pid := service.status()["pid"], signal.SIGKILL)
    eventually(lambda: has_ended(pid))
    assert first("logits(model)") == before
    assert first(f"{code}; [logits(model), shared(model) > 0.99]") == [before, True]


@pytest.mark.parametrize("code", [BY_MAP, CAST])
def test_the_first_replica_and_the_service_may_be_killed_in_mid_generation(
    stock, first, start, service, make, code
):
    path, victim = make(), start()
    generate = """
    words = torch.tensor([[1, 5, 9]]).to(GPU)
    steps = iter(range(8))
    model.register_forward_hook(lambda *_: next(steps) == 3 and exec(interrupt) or None)
    model.generate(words, min_new_tokens=8, max_new_tokens=8, do_sample=False).tolist()
    """
    for program in stock, victim, first:
        program(code, path=path)
    expected = stock(generate, interrupt="")
    victim.send(generate, interrupt="os.kill(os.getpid(), 19)")
    os.waitid(os.P_PID, victim.pid, os.WSTOPPED | os.WNOWAIT)
    pids = victim.pid, service.status()["pid"]
    assert first(generate, interrupt=f"for pid in {pids}: os.kill(pid, 9)") == expected
    eventually(lambda: all(map(has_ended, pids)))
    assert first("steps = iter([0]); [logits(model), shared(model) > 0.99]") == [
        stock("steps = iter([0]); logits(model)"),
        True,
    ]


# Calls `interrupt` when the third weight is set, or is moved into the published copy.
INTERRUPTED = """
import transformers.core_model_loading as loading
owner, name = (loading, "set_param_for_module") if early else (torch.Tensor, "copy_")
real, calls = getattr(owner, name), []
def counted(to, *given, **named):
    calls.append(early or (to.is_cuda and to.dtype == torch.uint8 and given[0].is_cuda))
    if calls[-1] and sum(calls) == 3:
        eval(interrupt)
    return real(to, *given, **named)
setattr(owner, name, counted)
try:
    model = language_model(path, device_map=GPU, dtype=torch.float32)
finally:
    setattr(owner, name, real)
[sum(calls) >= 3, logits(model)]
"""


@pytest.mark.parametrize("early", [True, False])
def test_the_service_may_be_killed_in_mid_load(stock, first, service, make, early):
    expected = stock(f"{CAST}; logits(model)", path=(path := make()))
    kill = f"os.kill({service.serve().pid}, 9)"
    assert first(INTERRUPTED, path=path, early=early, interrupt=kill) == [True, expected]
    assert "not shared" in first.said()
    first("[weight.data.zero_() for weight in model.parameters()] and None")


def test_the_next_replica_publishes_if_the_first_is_killed(stock, first, start, service, make):
    expected = stock(f"{CAST}; logits(model)", path=(path := make()))
    victim = start()
    victim.send(INTERRUPTED, path=path, early=False, interrupt="os.kill(os.getpid(), 19)")
    os.waitid(os.P_PID, victim.pid, os.WSTOPPED)
    first.send(f"{CAST}; [logits(model), shared(model) > 0.99]", path=path)
    victim.kill()
    assert first.receive() == [expected, True] and service.holders() == [first.pid]


def test_a_graph_gets_weights_whose_addresses_stay(stock, start, service, tensors):
    program = start()
    code = f"""
    {LOAD_FILE}
    was_shared = shared(t.values())
    graph, out = torch.cuda.CUDAGraph(keep_graph=True), torch.empty_like(t["w"])
    with torch.cuda.graph(graph):
        is_shared = shared(t.values())
        address = t["w"].data_ptr()
    t["w"].add_(1)
    [was_shared > 0.99, is_shared, address == t["w"].data_ptr(), digest(*t.values())]
    """
    assert program(code, path=tensors) == [True, *stock(code, path=tensors)[1:]]
    eventually(lambda: service.holders() == [])
    assert program(f"{LOAD_FILE}; shared(t.values())") == 0
    assert "no longer shared: a CUDA graph" in program.end()


def test_the_head_start_is_used_and_the_end_is_reported(stock, start, service, make):
    path = make(vocab_size=8192)
    program = start(f"--model={path}")
    eventually(lambda: [copy["state"] for copy in service.resident()] == ["ready"])
    assert service.holders() == []
    free = "torch.cuda.mem_get_info()[0]"
    program(f"torch.zeros(1).cuda(); {free}")
    assert program(free) >= stock(free) + 4 * MIB, "the idle copy counts as free"
    agree([stock, program], f"{BY_MAP}; logits(model)", path=path)
    program("model.lm_head.weight.data.zero_(); None")
    assert service.status()["counters"]["loads"] == 1
    report = program.end()
    assert "shared 4.6 MiB: 2.6 MiB is still shared, 2.0 MiB became its own, and 0.0" in report
    assert "loaded 4.6 MiB onto the GPU ahead" in report
    assert keys(service) == [None], "for a restart"


def test_a_model_in_a_mount_is_shared(programs, first, service, bench, make):
    path = make()
    mount = bench.mount(source=path.parent)
    agree(programs, f"{BY_MAP}; logits(model)", path=mount.path / "aligned" / path.name)
    assert first("shared(model)") > 0.99
    assert [len(copy["holders"]) for copy in service.resident(mount.path)] == [2]


def test_a_torch_that_is_bound_lazily_shares(stock, start, tensors, monkeypatch):
    monkeypatch.setenv("TORCH_USE_RTLD_GLOBAL", "1")
    program = start()
    agree([stock, program], f"{LOAD_FILE}; t['b'][0].zero_(); digest(*t.values())", path=tensors)
    assert program("[shared([t['w']]), shared([t['b']])]") == [1, 0]


def test_an_unknown_torch_loads_as_ever(stock, start, tensors):
    program = start()
    program("torch.Tensor._lazy_clone = torch.Tensor.clone")
    agree([stock, program], f"{LOAD_FILE}; digest(*t.values())", path=tensors)
    assert re.search("not shared: torch .* fails the check", program.end())
