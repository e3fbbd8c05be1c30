"""A model at a URL, as a local directory for a library that knows only those.

The directory links to the model's small files. In place of its weights it has a file that holds
none, so a reader that weightfs has not taken over fails, and never gets wrong bytes.
"""

import contextlib
import json
import os
import re
import tempfile
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import _native
from .._load.checkpoint import Checkpoint
from .._load.paths import is_web, scheme_of, without_secrets
from .._load.waiting import interruptibly
from .model_path import (
    ADAPTER_CONFIG,
    DIFFUSERS,
    TRANSFORMERS,
    ModelPath,
    Names,
    config_of,
    model_path,
    show_small_files,
)

FILE_SUFFIXES = (".safetensors", ".sft", ".bin", ".pt", ".pth", ".ckpt", ".json", ".packed")
# Arguments that steer the libraries' own downloads, and what does that for weightfs.
INSTEAD = {
    "token": "set HF_TOKEN",
    "cache_dir": "set HF_HUB_CACHE and XDG_CACHE_HOME",
    "local_files_only": "set HF_HUB_OFFLINE",
    "force_download": "leave it out, since each load checks the version",
    "proxies": "set HTTPS_PROXY",
    "code_revision": "give the Hub id",
    "gguf_file": "give the Hub id, or the directory that `weightfsctl fetch` prints",
}


def refuse(url: str, name: str, instead: str) -> ValueError:
    return ValueError(f"{without_secrets(url)}: {name} does not work with a URL; {instead}")


def small_files(url: str, revision: str | None = None) -> tuple[Path, str]:
    """Their directory, and the pinned URL, which offline may be a path in the Hub's cache."""
    if revision:
        found = re.fullmatch(r"(?i)(hf://(?:(?:model|dataset|space)s/)?[^/@]+/[^/@]+)(/.*)?", url)
        if not found:
            raise ValueError(f"{without_secrets(url)}: a revision needs an hf:// URL without one")
        url = f"{found[1]}@{urllib.parse.quote(revision, safe='')}{found[2] or ''}"
    stop = bytearray(1)
    directory, pinned = interruptibly(
        lambda: _native.fetch_small_files(os.fsencode(url), stop), stop
    )
    return Path(os.fsdecode(directory)), os.fsdecode(pinned)


def is_file(url: str) -> bool:
    return is_web(url) or url.lower().endswith(FILE_SUFFIXES)


def _usual_names(names: Names, variant: str | None, use_safetensors: bool | None) -> Iterator[str]:
    """In the libraries' order."""
    for name in names:
        if use_safetensors in (None, name == names.safetensors):
            for spelt in (name, f"{name}.index.json"):
                stem, _, suffix = spelt.rpartition(".")
                yield f"{stem}.{variant}.{suffix}" if variant else spelt


def find_weights(
    url: str, home: Path, names: Names, variant: str | None = None, safe: bool | None = None
) -> Checkpoint:
    """What the library would choose at URL, whose small files are in HOME, or else `load`.

    SAFE is the libraries' use_safetensors.
    """
    if not is_file(url):
        explicit = config_of(home).get("transformers_weights")
        for name in [explicit] if explicit else _usual_names(names, variant, safe):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                return Checkpoint(f"{url.rstrip('/')}/{name}")
        if explicit:
            raise FileNotFoundError(f"{url}: it lacks {explicit}, which its config.json names")
    if variant:
        raise FileNotFoundError(f"{without_secrets(url)}: no directory with the variant {variant}")
    checkpoint = Checkpoint(url)
    kind = checkpoint.meta()["format"]
    if kind in ("gguf", "onnx"):
        raise ValueError(f"{checkpoint.location}: the tensors of {kind} are not the library's")
    if safe == (kind != "safetensors"):
        raise ValueError(f"{checkpoint.location}: it is {kind}, against use_safetensors=")
    return checkpoint


def check_supported(url: str, home: Path) -> None:
    instead = "give the directory that `weightfsctl fetch` prints"
    if (home / ADAPTER_CONFIG).exists() and not is_file(url):
        raise refuse(url, "an adapter", instead)
    if (config_of(home).get("quantization_config") or {}).get("quant_method") == "torchao":
        raise refuse(url, "a model that torchao has saved", instead)


def _components(
    url: str, home: Path, variant: str | None, safe: bool | None, given: dict[str, Any]
) -> dict[str, tuple[Checkpoint, Names]]:
    """The models of a pipeline, but for those GIVEN. One that lacks the variant has its default."""
    found = {}
    has_variant = False
    for name, kind in json.loads((home / "model_index.json").read_bytes()).items():
        is_model = isinstance(kind, list) and kind[0] and name in os.listdir(home)
        if not is_model or name in given or not (home / name / "config.json").is_file():
            continue
        names = TRANSFORMERS if "transformers_version" in config_of(home / name) else DIFFUSERS
        names = {"transformers": TRANSFORMERS, "diffusers": DIFFUSERS}.get(kind[0], names)
        check_supported(url, home / name)
        for choice in dict.fromkeys([variant, None]):
            # The library says so if it needs weights that are not there.
            with contextlib.suppress(FileNotFoundError):
                part = f"{url.rstrip('/')}/{name}"
                found[name] = find_weights(part, home / name, names, choice, safe), names
                has_variant |= choice is not None
                break
    if variant and not has_variant:
        raise ValueError(f"{url}: none of its models has the variant {variant}")
    return found


@contextlib.contextmanager
def remote_model_path(
    url: str, names: Names, is_pipeline: bool, arguments: dict[str, Any]
) -> Iterator[ModelPath]:
    """What to pass on for URL. Takes from ARGUMENTS those that it has honoured."""
    for name, instead in INSTEAD.items():
        value = arguments.get(name)
        if value or (name == "token" and value is False):
            raise refuse(url, f"{name}=", instead)
    if subfolder := arguments.pop("subfolder", None):
        if is_file(url):
            raise ValueError(f"{without_secrets(url)}: subfolder= needs a directory that has it")
        url = f"{url.rstrip('/')}/{subfolder}"
    home, pinned = small_files(url, arguments.pop("revision", None))
    if not scheme_of(pinned):
        with model_path(pinned, names, arguments) as found:
            yield found
        return
    choice = arguments.pop("variant", None), arguments.pop("use_safetensors", None)
    arguments["use_safetensors"] = False
    if is_pipeline:
        parts = _components(pinned, home, *choice, arguments)
    else:
        check_supported(pinned, home)
        parts = {"": (find_weights(pinned, home, names, *choice), names)}
        if not (home / "config.json").is_file() and "config" not in arguments:
            raise FileNotFoundError(
                f"{without_secrets(url)}: no config.json beside it; give config="
            )
    with tempfile.TemporaryDirectory(prefix="weightfs-") as temporary:
        top = Path(temporary)
        for name, (_, called) in parts.items():
            (top / name).mkdir(exist_ok=True)
            show_small_files(home / name, top / name, arguments.get("config"))
            (top / name / called.pickle).touch()
        if is_pipeline:
            show_small_files(home, top)
        shown = {str(top / name): checkpoint for name, (checkpoint, _) in parts.items()}
        yield ModelPath(temporary, shown, without_secrets(url))
