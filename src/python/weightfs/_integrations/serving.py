"""What the loaders for vLLM and SGLang have in common, since one's default is the other's child."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .redirection import Redirection
from .remote_model import refuse
from .remote_serving import is_served, served_checkpoint
from .remote_tensor import remote_tensors


class Redirecting:
    """Goes before a DefaultModelLoader, which still chooses, downloads and filters the files."""

    log: Any
    _redirection: Redirection | None = None
    _files: list[str] = []  # noqa: RUF012

    @contextlib.contextmanager
    def _redirected(self, model: Any) -> Iterator[None]:
        self._redirection = redirection = Redirection()
        try:
            with redirection.into(model):
                yield
        finally:
            self._redirection = None
        moved, offered = redirection.moved, redirection.offered
        self.log.info("weightfs moved %d bytes, of %d in the checkpoint", moved, offered)
        if not moved:
            self.log.warning("weightfs could move none of this model, so it loaded no faster")

    def _prepare_weights(self, *given: Any, **named: Any) -> Any:
        prepared = super()._prepare_weights(*given, **named)  # type: ignore[misc]
        _, files, is_safetensors, *_ = prepared
        self._files = list(files) if is_safetensors else []
        return prepared

    def _remote_weights(self, source: Any) -> Iterator[tuple[str, Any]]:
        checkpoint = served_checkpoint(source.model_or_path)
        if any(getattr(source, name, None) for name in ("subfolder", "allow_patterns_overrides")):
            instead = "serve the directory that `weightfsctl fetch` prints"
            raise refuse(checkpoint.location, "a model that picks its own files", instead)
        checkpoint.warn()
        return ((source.prefix + name, tensor) for name, tensor in remote_tensors(checkpoint))

    def _get_weights_iterator(self, source: Any, *rest: Any, **named: Any) -> Any:
        self._files = []
        if is_served(source.model_or_path):
            weights = self._remote_weights(source)
        else:
            weights = super()._get_weights_iterator(source, *rest, **named)  # type: ignore[misc]
        if not self._redirection:
            return weights
        return self._redirection.mark(weights, self._files, source.prefix)
