"""Writes GGUF files and PyTorch pickles piece by piece, so that they can be old, odd or hostile."""

import struct
import zipfile

U32, STRING, ARRAY = 4, 8, 9


def gguf_string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def gguf_pair(key, kind, value):
    return gguf_string(key) + struct.pack("<I", kind) + value


def gguf_count(key, value):
    return gguf_pair(key, U32, struct.pack("<I", value))


def gguf_header(tensors=(), pairs=(), version=3):
    """TENSORS are (name, dimensions with the fastest first, type, offset)."""
    parts = [b"GGUF", struct.pack("<IQQ", version, len(tensors), len(pairs)), *pairs]
    for name, shape, kind, offset in tensors:
        parts += [
            gguf_string(name),
            struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset),
        ]
    return b"".join(parts)


def gguf_file(tensors=(), pairs=(), data=b"", version=3):
    header = gguf_header(tensors, pairs, version)
    return header + bytes(-len(header) % 32) + data


def py_string(text):
    return b"X" + struct.pack("<I", len(text.encode())) + text.encode()


def py_int(number):
    return b"\x8a\x08" + struct.pack("<q", number)


def py_tuple(*items):
    return b"(" + b"".join(items) + b"t"


def py_dict(**items):
    return b"}(" + b"".join(py_string(key) + value for key, value in items.items()) + b"u"


def py_call(module, name, *arguments):
    return f"c{module}\n{name}\n".encode() + py_tuple(*arguments) + b"R"


def py_storage(key="0", count=4, kind="FloatStorage", view=b""):
    fields = [py_string("storage"), f"ctorch\n{kind}\n".encode(), py_string(key), py_string("cpu")]
    return py_tuple(*fields, py_int(count), view) + b"Q"


def py_tensor(shape=(4,), strides=(1,), offset=0, storage=None, call="_rebuild_tensor_v2", more=()):
    sizes = py_tuple(*map(py_int, shape)), py_tuple(*map(py_int, strides))
    rest = () if call == "_rebuild_tensor" else (b"\x89", b"N", *more)
    return py_call("torch._utils", call, storage or py_storage(), py_int(offset), *sizes, *rest)


FOUR_FLOATS = struct.pack("<4f", 1, 2, 3, 4)


def write_torch_zip(path, body, records=None, compression=zipfile.ZIP_STORED):
    """BODY is a pickle without its first and last instructions."""
    with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02" + body + b".")
        for name, data in ({"data/0": FOUR_FLOATS} if records is None else records).items():
            archive.writestr(f"archive/{name}", data)
    return path


def rezip(path, target, compression=zipfile.ZIP_DEFLATED, root="other root", change=None):
    """Zips the members again, sorted and behind their folder, as an archiver would."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w", compression) as new:
        new.mkdir(root)
        for name in sorted(old.namelist()):
            record, data = name.partition("/")[2], old.read(name)
            new.writestr(f"{root}/{record}", change(record, data) if change else data)
    return target
