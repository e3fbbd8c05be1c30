"""--load-format weightfs for vLLM."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from .._share.changes import Snapshot
from .._share.publishing import Claim
from .fit import expect, fitting
from .serving import Redirecting
from .vllm_sharing import (
    OUTSIDE,
    attach_to,
    building,
    check_shareable,
    claim_for,
    is_target,
    refuse_updates,
)

expect(
    DefaultModelLoader,
    _prepare_weights="self model_name_or_path subfolder revision fall_back_to_pt",
    _get_weights_iterator="self source",
    load_weights="self model model_config",
    load_model="self vllm_config model_config prefix",
)

# Attention writes to its scales, and some kernels to a workspace, which are small parameters.
MIN_SHARED = 64 << 10

# From the accounting to the loading, so that what was counted cannot be evicted meanwhile.
_counted: list[Claim] = []


class Loader(Redirecting, DefaultModelLoader):  # type: ignore[misc]
    log = init_logger("vllm.weightfs")

    def __init__(self, load_config: Any) -> None:
        usual = copy.copy(load_config)
        usual.load_format = "auto"
        usual.model_loader_extra_config = dict(load_config.model_loader_extra_config)
        self._is_shared = usual.model_loader_extra_config.pop("shared", False)
        if not isinstance(self._is_shared, bool):
            raise ValueError(f'"shared" is true or false, not {self._is_shared!r}')
        super().__init__(usual)
        self._claimed: list[str] = []
        self._snapshot: Any = None

    def _claim(self, vllm_config: Any, is_for_loading: bool) -> Claim:
        check_shareable(vllm_config)
        model = vllm_config.model_config
        self._claimed = self._prepare_weights(model.model, None, model.revision, True, None)[1]
        return claim_for(vllm_config, sorted(self._claimed), is_for_loading)

    def get_external_weight_memory(self, vllm_config: Any) -> int:
        """A copy that is still to be built shows in what the engine measures afterwards."""
        if not self._is_shared:
            return 0
        with self._claim(vllm_config, is_for_loading=False) as claim:
            _counted[:] = [claim] * claim.is_published
            return claim.size

    @contextlib.contextmanager
    def accounting(self, workers: Any, vllm_config: Any) -> Iterator[None]:
        """Around Worker.init_device, in a vLLM that does not call get_external_weight_memory."""
        if not self._is_shared:
            yield
            return
        with fitting("vllm"):
            request_memory = workers.request_memory

        def request_the_rest(snapshot: Any, cache_config: Any) -> Any:
            share = self.get_external_weight_memory(vllm_config) / snapshot.total_memory
            snapshot.measure()
            rest = copy.copy(cache_config)
            rest.gpu_memory_utilization -= share
            return request_memory(snapshot, rest)

        workers.request_memory = request_the_rest
        try:
            yield
        finally:
            workers.request_memory = request_memory

    def _get_weights_iterator(self, source: Any) -> Any:
        weights = super()._get_weights_iterator(source)
        if self._snapshot and not set(self._files) <= set(self._claimed):
            raise ValueError(
                f"{source.model_or_path}: a model that picks its own files cannot be shared"
            )
        return weights

    def load_weights(self, model: Any, model_config: Any) -> None:
        if self._claimed and not self._snapshot:
            self._snapshot = Snapshot(model, OUTSIDE)
        with self._redirected(model):
            super().load_weights(model, model_config)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        self._claimed, self._snapshot = [], None
        if not (self._is_shared and is_target(vllm_config, model_config, prefix)):
            return super().load_model(vllm_config, model_config, prefix)
        with self._claim(vllm_config, is_for_loading=True) as claim:
            _counted.clear()
            if claim.is_published:
                with set_default_torch_dtype(model_config.dtype), torch.device("meta"):
                    model = initialize_model(vllm_config=vllm_config, model_config=model_config)
                attach_to(claim, model)
                self.log.info("weightfs attached %d bytes, and copied none", claim.size)
            else:
                with building():
                    model = super().load_model(vllm_config, model_config, prefix)
                    self._snapshot.publish(claim, least=MIN_SHARED)
                self._snapshot = None
                self.log.info("weightfs published %d bytes", claim.size)
        refuse_updates(model)
        return model.eval()
