"""From any path that weightfs takes to one that a library's from_pretrained takes.

The library chooses the files wherever it can: a Hub id or a model's directory is passed on.
A checkpoint that it would not choose is shown to it in a stand-in directory, under the usual name.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._load.checkpoint import Checkpoint

ADAPTER_CONFIG = "adapter_config.json"
PACKED = (".safetensors.packed", ".sft.packed")
# The arguments by which the library chooses among a directory's files.
CHOOSERS = ("subfolder", "variant", "gguf_file")


class Names(NamedTuple):
    """What a library calls the weights."""

    safetensors: str
    pickle: str


TRANSFORMERS = Names("model.safetensors", "pytorch_model.bin")
DIFFUSERS = Names("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")


class ModelPath(NamedTuple):
    given: str  # to the library
    # Of a stand-in: the checkpoint that each of its directories shows, and the name that the model
    # should remember.
    checkpoints: Mapping[str, Checkpoint] = {}
    name: str = ""


def _in_mirror(path: Path) -> Path:
    """PATH's counterpart under aligned/, if it lies in a mount's other views."""
    real = path.resolve()
    top = next(parent for parent in (real, *real.parents) if os.path.ismount(parent))
    if not all((top / view).is_dir() for view in ("tensors", "npy", "aligned", "meta")):
        return path
    parts = real.relative_to(top).parts
    return path if parts[:1] == ("aligned",) else top.joinpath("aligned", *parts[1:])


def config_of(directory: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):  # the library will say why
        return dict(json.loads((directory / "config.json").read_bytes()))
    return {}


def _explicit_weights(directory: Path) -> bool:
    return bool(config_of(directory).get("transformers_weights"))


def _has(directory: Path, name: str) -> bool:
    return (directory / name).is_file() or (directory / f"{name}.index.json").is_file()


def _is_packed(directory: Path) -> bool:
    files = (file for file in directory.glob("*.packed") if file.name.endswith(PACKED))
    return any(not file.with_suffix("").exists() for file in files)


def _is_model(directory: Path, names: Names, arguments: dict[str, Any]) -> bool:
    """Whether the library can tell by itself what to load from DIRECTORY."""
    if any(_has(directory, name) for name in (ADAPTER_CONFIG, "model_index.json")):
        return True
    if arguments.get("subfolder") or arguments.get("gguf_file"):
        return os.path.exists(directory / (arguments.get("subfolder") or arguments["gguf_file"]))
    if not _has(directory, "config.json") and not (
        "config" in arguments and arguments.get("variant")
    ):
        return False
    return not _is_packed(directory) and bool(
        any(_has(directory, name) for name in names)
        or arguments.get("variant")
        or _explicit_weights(directory)
    )


def _snapshot(repository: Path, arguments: dict[str, Any]) -> Path:
    """The revision that is asked for, of a repository in the Hub cache."""
    revision = arguments.get("revision") or "main"
    reference = repository / "refs" / revision
    snapshot = (
        repository
        / "snapshots"
        / (reference.read_text().strip() if reference.is_file() else revision)
    )
    if snapshot.is_dir():
        arguments.pop("revision", None)
        return snapshot
    if arguments.get("revision"):
        raise FileNotFoundError(f"{repository}: it holds no revision {revision!r}")
    return repository


def _link_weights(meta: dict[str, Any], near: Path, directory: Path, name: str) -> None:
    """Shows safetensors files in DIRECTORY as the checkpoint NAME. NEAR holds them."""
    home = Path(meta["files"][-1]).parent
    sources = dict.fromkeys(tensor["source"] for tensor in meta["tensors"])
    links = {
        source: f"shard-{n}.safetensors" if len(sources) > 1 else name
        for n, source in enumerate(sources)
    }
    for source, link in links.items():
        (directory / link).symlink_to(near / Path(source).relative_to(home))
    if len(sources) > 1:
        places = {tensor["name"]: links[tensor["source"]] for tensor in meta["tensors"]}
        index = {"metadata": {}, "weight_map": places}
        (directory / f"{name}.index.json").write_text(json.dumps(index))


def _is_weights(name: str) -> bool:
    return name == ADAPTER_CONFIG or any(part in name for part in (".safetensors", ".bin"))


def show_small_files(home: Path | None, directory: Path, config: Any = None) -> None:
    """Links what DIRECTORY lacks of HOME, but for weights. CONFIG is for want of a config.json."""
    for file in home.iterdir() if home else ():
        if not _is_weights(file.name) and not (directory / file.name).exists():
            (directory / file.name).symlink_to(file.absolute())
    shown = directory / "config.json"
    if not shown.exists() and hasattr(config, "to_json_file"):
        config.to_json_file(shown)
    stored = config_of(directory)
    if stored.pop("transformers_weights", None):
        shown.unlink()
        shown.write_text(json.dumps(stored))


@contextlib.contextmanager
def _stand_in(
    checkpoint: Checkpoint, near: Path, names: Names, arguments: dict[str, Any]
) -> Iterator[ModelPath]:
    meta = checkpoint.meta()
    if meta["format"] == "onnx":
        raise ValueError(f"{checkpoint.location}: an ONNX model's tensors are not the library's")
    # A mount of one file shows nothing beside it.
    places = (near, Path(meta["files"][-1]).parent)
    home = next((place for place in places if (place / "config.json").is_file()), None)
    if not home and "config" not in arguments:
        raise FileNotFoundError(f"{checkpoint.location}: no config.json beside it; give config=")
    if arguments.pop("use_safetensors", None) == (meta["format"] != "safetensors"):
        raise ValueError(f"{checkpoint.location}: it is {meta['format']}, against use_safetensors=")
    # What the library's own readers could not open, an empty file stands for.
    is_packed = any(file.endswith(".packed") for file in meta["files"])
    is_linked = meta["format"] == "safetensors" and not meta["warnings"] and not is_packed
    arguments["use_safetensors"] = is_linked
    with tempfile.TemporaryDirectory(prefix="weightfs-") as temporary:
        directory = Path(temporary)
        show_small_files(home, directory, arguments.get("config"))
        if is_linked:
            _link_weights(meta, near, directory, names.safetensors)
        else:
            (directory / names.pickle).touch()
        yield ModelPath(temporary, {temporary: checkpoint}, str(home or checkpoint.location))


def _open(path: Path) -> Checkpoint | None:
    """None for what may be a Hub id. A name that no file has can still be that of some shards."""
    try:
        return Checkpoint(path.absolute())  # so that an id is left to the library
    except FileNotFoundError:
        if path.exists() or path.is_absolute():
            raise
        return None


@contextlib.contextmanager
def model_path(given: str, names: Names, arguments: dict[str, Any]) -> Iterator[ModelPath]:
    """What to pass on for GIVEN. Takes from ARGUMENTS those that it has honoured."""
    path = Path(given)
    directory = _in_mirror(path) if path.is_dir() else path
    if (directory / "snapshots").is_dir():
        path = directory = _snapshot(directory, arguments)
    if directory.is_dir() and _is_model(directory, names, arguments):
        yield ModelPath(given if directory == Path(given) else str(directory))
        return
    checkpoint = _open(path)
    if not checkpoint:
        yield ModelPath(given)
        return
    if arguments.get("revision"):
        raise ValueError(f"{given}: revision= needs a Hub id, or a repository in the Hub's cache")
    location = Path(checkpoint.location)
    if location.suffix.lower() == ".gguf":
        raise ValueError(f"{location}: give its directory, and gguf_file={location.name!r}")
    near = _in_mirror(location.parent) if checkpoint.mounted else location.parent
    is_default = location.name == names.safetensors and _has(near, location.name)
    is_plain = not _has(near, ADAPTER_CONFIG) and not _explicit_weights(near)
    if _is_model(near, names, arguments) and directory.is_dir():
        yield ModelPath(str(near))
    elif chosen := [name for name in CHOOSERS if arguments.get(name)]:
        raise ValueError(f"{given}: {chosen[0]}= needs a directory that has it")
    elif _is_model(near, names, arguments) and is_default and is_plain:
        if arguments.get("use_safetensors") is False:
            raise ValueError(f"{location}: it is safetensors, against use_safetensors=")
        yield ModelPath(str(near))
    else:
        with _stand_in(checkpoint, near, names, arguments) as found:
            yield found
