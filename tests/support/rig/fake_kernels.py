"""Importing this has the processor compute in place of torch's CUDA kernels, for the fake runtime.

Torch's allocator, streams, plain copies and copying on write stay its own. An operator's inputs are
copied to the host, and what it writes is copied back, so it reads and writes the GPU's memory just
where its schema says. Which real kernels ask for more or less than that, only a GPU can tell.
"""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These launch nothing.
NATIVE = "empty", "resize_", "set_", "record_stream", "is_set_to", "_local_scalar_dense"
# These lack a type there.
ON_HOST = {aten.histc.default: lambda x, *rest: x.double().histc(*rest).to(x.dtype)}
# The real ones ask for a pointer to write to their weights.
ASKING_TO_WRITE = aten._grouped_mm.default, aten._int_mm.default, aten._weight_int8pack_mm.default
library = torch.library.Library("aten", "IMPL")


def span(tensor):
    """The bytes from its first element to its last."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    size, empty = tensor.element_size(), torch.empty(0, dtype=torch.uint8, device=tensor.device)
    start = tensor.storage_offset() * size
    return empty.set_(tensor.untyped_storage(), start, ((last + 1) * size,))


def on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    host = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cpu")
    if host.numel():
        aten.copy_.default.redispatch(HOST, span(host), span(value))
    return host


def write_back(tensor, host):
    if tensor.shape != host.shape:
        tensor.resize_(host.shape)
    if host.numel():
        whole = on_host(tensor).copy_(host)
        aten.copy_.default.redispatch(HOST, span(tensor), span(whole))
    return tensor


def copy(to, source, non_blocking=False):
    if not to.numel():
        return to
    is_alike = to.dtype == source.dtype and to.shape == source.shape
    if is_alike and to.is_contiguous() and source.is_contiguous():
        return aten.copy_.default.redispatch(HOST, to, source)
    if to.is_cuda:
        return write_back(to, on_host(source).expand(to.shape))
    return to.copy_(on_host(source))


def is_list(argument):
    return isinstance(argument.type, torch.ListType)


def emulated(operator):
    def kernel(*given, **named):
        devices = [getattr(v, "device", v) for v in tree_leaves((given, named))]
        device = next(d for d in devices if isinstance(d, torch.device) and d.type == "cuda")
        if operator in ASKING_TO_WRITE:
            given[1].data_ptr()
        hosts = tree_map(on_host, (given, named))
        results = ON_HOST.get(operator, operator)(*hosts[0], **hosts[1])
        written = {}
        for place, argument in enumerate(operator._schema.arguments):
            key = (1, argument.name) if argument.name in named else (0, place)
            if argument.is_write and (key[0] or place < len(given)):
                pairs = [tree_leaves(side[key[0]][key[1]]) for side in ((given, named), hosts)]
                # The real kernels write to a list through pointers that they got for reading.
                if is_list(argument) and any(map(torch._C._is_cow_tensor, pairs[0])):
                    raise RuntimeError("CUDA error: an illegal memory access was encountered")
                for tensor, host in zip(*pairs, strict=True):
                    written[id(host)] = tensor if tensor is host else write_back(tensor, host)

        def on_gpu(host):
            if not isinstance(host, torch.Tensor) or id(host) in written:
                return written.get(id(host), host)
            made = torch.empty_strided(host.shape, host.stride(), dtype=host.dtype, device=device)
            return write_back(made, host)

        return tree_map(on_gpu, results)

    return kernel


def register(name, kernel):
    def hidden(*given, **named):
        with torch._C.DisableTorchFunction():  # as a real kernel is from subclasses and modes
            return kernel(*given, **named)

    library.impl(name, hidden, "CUDA")


def install():
    register("copy_", copy)
    for whole in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        space, _, name = whole.partition("::")
        if space != "aten" or name.startswith((*NATIVE, "copy_")):
            continue
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(aten, packet), overload or "default")
        on_host_too = torch._C._dispatch_has_computed_kernel_for_dispatch_key(whole, "CPU")
        if on_host_too and not operator.is_view:
            register(name, emulated(operator))


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that kernels are being replaced
    install()
torch.backends.cudnn.enabled = False
for backend in "flash", "mem_efficient", "cudnn":
    getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)
