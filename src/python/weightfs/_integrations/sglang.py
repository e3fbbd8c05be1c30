"""--load-format weightfs for SGLang."""

import copy
import dataclasses
import logging
from typing import Any

from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.model_loader.loader import DefaultModelLoader, get_model_loader

from .fit import NAME, expect
from .remote_model import refuse
from .remote_serving import files_left_out, served_checkpoint
from .serving import Redirecting

# SGLang adds this file to those that the index lists.
GLM_DRAFT = "mtp.safetensors"

expect(
    DefaultModelLoader,
    _prepare_weights="self model_name_or_path",
    _get_weights_iterator="self source",
    load_weights_and_postprocess="model weights target_device",
    load_weights_only="model weights target_device",
    postprocess_weights="model target_device",
)


class Loader(Redirecting, DefaultModelLoader):  # type: ignore[misc]
    log = logging.getLogger("sglang.weightfs")

    def __init__(self, load_config: Any) -> None:
        usual = copy.copy(load_config)
        usual.load_format = LoadFormat.AUTO
        super().__init__(usual)

    def load_model(self, *, model_config: Any, **named: Any) -> Any:
        usual = type(get_model_loader(self.load_config, model_config))
        if usual is not DefaultModelLoader:
            raise ValueError(f"this model needs {usual.__name__}; leave out --load-format {NAME}")
        return super().load_model(model_config=model_config, **named)

    def _remote_weights(self, source: Any) -> Any:
        kinds = source.model_config.hf_config.architectures if source.model_config else None
        is_draft = any(
            kind.startswith("Glm4Moe") and kind.endswith("NextN") for kind in kinds or ()
        )
        if is_draft and GLM_DRAFT in files_left_out(source.model_or_path):
            url = served_checkpoint(source.model_or_path).location
            raise refuse(url, f"{GLM_DRAFT} outside the index", "serve a local directory")
        if self.load_config.draft_model_idx is None:
            return super()._remote_weights(source)
        weights = super()._remote_weights(dataclasses.replace(source, prefix=""))
        return self._filter_mtp_weights(weights, source.prefix, self.load_config.draft_model_idx)

    def load_weights_and_postprocess(self, model: Any, weights: Any, target_device: Any) -> None:
        if self.load_config.draft_model_idx is not None:  # its iterator renames the tensors
            self.load_weights_only(model, weights, target_device)
        else:
            with self._redirected(model):
                self.load_weights_only(model, weights, target_device)
        self.postprocess_weights(model, target_device)
