"""Reads a server's model from the moment that its arguments are known, long before its workers do.

Nothing is downloaded for this: a model that is not on the machine is passed over.
"""

import os
from pathlib import Path
from typing import Any

from .._load.prefetching import start_reading
from .._share.attach import status
from .remote_serving import is_served


def _directory(model: str, revision: str | None, download_dir: str | None) -> Path:
    """Where the server will look for MODEL, which may be a Hub id."""
    if os.path.exists(model):
        return Path(model)
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(download_dir or HF_HUB_CACHE, "--".join(["models", *model.split("/")]))
    revision = revision or "main"
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if os.path.isfile(reference) else revision
    return repository / "snapshots" / commit


def _directories(download_dir: str | None, *models: tuple[Any, str | None]) -> list[Path]:
    """For those of the MODELS, each with its revision, that are set and are no URL."""
    return [
        _directory(str(model), revision, download_dir)
        for model, revision in models
        if model and not is_served(str(model))
    ]


def _is_published() -> bool:
    return any(copy["key"].startswith("vLLM ") for copy in status()["resident"] if copy.get("key"))


def start_vllm(arguments: Any) -> None:
    # A replica or a restart reads no weights, and only its workers can tell whether it is one.
    if (arguments.model_loader_extra_config or {}).get("shared") and _is_published():
        return
    draft = arguments.speculative_config or {}
    directories = _directories(
        arguments.download_dir,
        (arguments.model, arguments.revision),
        (draft.get("model") or getattr(arguments, "spec_model", None), draft.get("revision")),
    )
    # vLLM prefers Mistral's own files, where a repository has both kinds.
    start_reading((), [min(d.glob("consolidated*.safetensors"), default=d) for d in directories])


def start_sglang(settings: Any) -> None:
    draft = settings.speculative_draft_model_path, settings.speculative_draft_model_revision
    model = settings.model_path, settings.revision
    start_reading((), _directories(settings.download_dir, model, draft))
