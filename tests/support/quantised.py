"""The tensors of quantised layers, by the ends of their names."""

from package import need

torch = need("torch")
E4M3 = torch.float8_e4m3fn


def under(layer, parts):
    return {f"{layer}.{suffix}": tensor.clone() for suffix, tensor in parts.items()}


def marker(text):
    """ComfyUI's description of a layer."""
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def octets(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def fp8(*shape, dtype=E4M3):
    return (torch.randn(shape) * 40).to(dtype)


def packed(numbers, bits):
    """Each row as one stream of bits in int32, the lowest first."""
    stream = (numbers[..., None] >> torch.arange(bits) & 1).reshape(len(numbers), -1, 32)
    return (stream << torch.arange(32)).sum(-1).to(torch.int32)


def integers(bits, inputs=256, outputs=96, groups=4):
    values = torch.randint(1 << bits, (inputs, outputs))
    return values, torch.randint(1 << bits, (groups, outputs)), torch.rand(groups, outputs).half()


def gptq(bits, version="gptq", shuffled=True, zeros=None):
    values, random_zeros, scales = integers(bits)
    zeros = random_zeros.clamp(int(version == "gptq")) if zeros is None else zeros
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
