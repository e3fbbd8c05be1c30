"""A server's model at a URL: the directory that stands for it in all of the server's processes.

It has the small files, a note of the pinned URL and version, and a safetensors file that is only a
header, from which the servers learn what is quantised. Its name depends on those alone, since the
servers' compile caches and the key of shared weights hold the model's path.
"""

import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from .. import _native
from .._load.checkpoint import Checkpoint
from .._load.paths import is_web, scheme_of, without_secrets
from .._load.waiting import interruptibly
from .model_path import TRANSFORMERS, show_small_files
from .remote_model import INSTEAD, check_supported, find_weights, is_file, refuse, small_files

NOTE = "weightfs-source"
INDEX = f"{TRANSFORMERS.safetensors}.index.json"
MISTRAL = "consolidated"
# The servers read all the files with the first of these suffixes that a directory has,
SUFFIXES = (".safetensors", ".bin", ".pt")
# except for these, or those that INDEX lists.
TRAINING_STATE = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")
# Options that steer the servers' own downloads and readers, and what does that for weightfs.
UNFIT = {
    "download_dir": INSTEAD["cache_dir"],
    "hf_token": INSTEAD["token"],
    "code_revision": INSTEAD["code_revision"],
    "safetensors_load_strategy": "leave it out",
}


def _variable(directory: Path) -> str:
    """Takes a URL to the workers whole. It may hold a password, and so is not written down."""
    return f"WEIGHTFS_URL_{directory.name}"


def _header(checkpoint: Checkpoint) -> bytes:
    tensors = {}
    start = 0
    for entry in checkpoint.select():
        place = [start, start + entry.size]
        tensors[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": place}
        start += entry.size
    text = json.dumps(tensors).encode()
    return len(text).to_bytes(8, "little") + text


def _is_mistral(checkpoint: Checkpoint) -> bool:
    return os.path.basename(checkpoint.location).startswith(MISTRAL)


def _choose(url: str, home: Path) -> tuple[Checkpoint, list[str]]:
    """What a server would read at URL, and the weights files beside it that it would not."""
    if is_file(url):
        return find_weights(url, home, TRANSFORMERS), []
    listing = interruptibly(lambda: _native.list_url(os.fsencode(url)))
    names = {name.removesuffix(".packed") for name in listing.split("\0")}
    names = {
        name for name in names if not name.startswith(".") and not name.endswith(TRAINING_STATE)
    }
    kinds = ({name for name in names if name.endswith(suffix)} for suffix in SUFFIXES)
    files = next(filter(None, kinds), set[str]())
    if INDEX in names and len(files) > 1:
        checkpoint = Checkpoint(f"{url.rstrip('/')}/{INDEX}")
        return checkpoint, sorted(files - checkpoint.file_names)
    checkpoint = find_weights(url, home, TRANSFORMERS)
    left_out = sorted(files - checkpoint.file_names)
    for name in left_out:
        # Mistral ships a model in its own format beside the usual one.
        if name.startswith(MISTRAL) == _is_mistral(checkpoint):
            raise ValueError(
                f"{url}: the server would also read {name}, which is no part of "
                f"{os.path.basename(checkpoint.location)}; add {INDEX} with all that it should "
                "read, or give the URL of one checkpoint's file"
            )
    return checkpoint, left_out


def served_directory(url: str, revision: str | None) -> str:
    home, pinned = small_files(url, revision)
    if not scheme_of(pinned):
        return str(home)
    check_supported(pinned, home)
    checkpoint, left_out = _choose(pinned, home)
    note = json.dumps([checkpoint.location, checkpoint.meta()["version"], left_out])
    name = hashlib.sha256(ascii((note, home, sorted(os.listdir(home)))).encode()).hexdigest()[:32]
    top = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "weightfs/served")
    top.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=top) as temporary:
        made = Path(temporary, name)
        made.mkdir()
        (made / NOTE).write_text(note)
        show_small_files(home, made)
        # The servers tell Mistral's own format by this name.
        weights = f"{MISTRAL}.safetensors" if _is_mistral(checkpoint) else TRANSFORMERS.safetensors
        (made / weights).write_bytes(_header(checkpoint))
        (top / name).mkdir(exist_ok=True)
        for file in list(made.iterdir()):  # another server may be using the same ones
            file.replace(top / name / file.name)
    if is_web(pinned):
        os.environ[_variable(top / name)] = pinned
    return str(top / name)


def is_served(directory: str) -> bool:
    return os.path.isfile(os.path.join(directory, NOTE)) and "/weightfs/served/" in directory


def served_checkpoint(directory: str) -> Checkpoint:
    location, version, _ = json.loads(Path(directory, NOTE).read_text())
    checkpoint = Checkpoint(os.environ.get(_variable(Path(directory)), location))
    if checkpoint.meta()["version"] != version:
        raise ValueError(f"{location}: it was replaced after the server started; start it again")
    return checkpoint


def files_left_out(directory: str) -> list[str]:
    """The weights files beside the served checkpoint, which a server reads only by their names."""
    names: list[str] = json.loads(Path(directory, NOTE).read_text())[2]
    return names


def _replacements(settings: Any, revisions: dict[str, str], model: str) -> dict[str, Any]:
    """For the SETTINGS that are URLs, among those that REVISIONS names with their revisions."""
    changes: dict[str, Any] = {}
    for name, revision in revisions.items():
        url = str(getattr(settings, name, None))
        if not scheme_of(url):
            continue
        for unfit, instead in UNFIT.items():
            if getattr(settings, unfit, None):
                raise refuse(url, f"--{unfit.replace('_', '-')}", instead)
        wanted = getattr(settings, revision, None)
        if name == model:
            changes[name] = served_directory(url, wanted)
        elif url == getattr(settings, model) and wanted in (None, settings.revision):
            changes[name] = changes[model]
        elif "draft" in name:
            changes[name] = served_directory(url, wanted)
        else:
            changes[name] = str(small_files(url, wanted)[0])
    return changes


def localise_vllm(arguments: Any) -> None:
    """Replaces the URLs among vLLM's EngineArgs."""
    revisions = {
        "model": "revision",
        "tokenizer": "tokenizer_revision",
        "hf_config_path": "revision",
    }
    changes = _replacements(arguments, revisions, "model")
    if "model" in changes:
        changes["served_model_name"] = arguments.served_model_name or without_secrets(
            arguments.model
        )
        if arguments.tokenizer_revision and not arguments.tokenizer:
            home, _ = small_files(arguments.model, arguments.tokenizer_revision)
            changes["tokenizer"] = str(home)
    draft = arguments.speculative_config or {}
    if scheme_of(getattr(arguments, "spec_model", None) or ""):
        changes["spec_model"] = served_directory(arguments.spec_model, draft.get("revision"))
    if scheme_of(draft.get("model") or ""):
        directory = served_directory(draft["model"], draft.get("revision"))
        changes["speculative_config"] = draft | {"model": directory}
    vars(arguments).update(changes)


def sglang_changes(settings: Any) -> dict[str, Any]:
    """What replaces the URLs among SGLang's ServerArgs."""
    revisions = {
        "model_path": "revision",
        "tokenizer_path": "revision",
        "speculative_draft_model_path": "speculative_draft_model_revision",
    }
    changes = _replacements(settings, revisions, "model_path")
    if "model_path" in changes and not settings.served_model_name:
        # To SGLang, a colon in that name starts the name of an adapter.
        name = without_secrets(settings.model_path).partition("://")[2]
        changes["served_model_name"] = name.replace(":", "_")
    return changes
