"""The entry points that vLLM and SGLang call in each of their processes.

They import nothing that the server has not imported, so one that does not use them pays nothing.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from .._load.paths import scheme_of
from .after_import import after_import
from .fit import NAME, Misfit, fitting
from .head_start import start_sglang, start_vllm


def _register_with_vllm(loaders: Any) -> None:
    class Chooser(loaders.BaseModelLoader):  # type: ignore[misc]
        def __new__(cls, load_config: Any) -> Any:
            with fitting("vllm"):
                from .vllm import Loader
            return Loader(load_config)

    loaders.register_model_loader(NAME)(Chooser)


def _teach_worker(workers: Any) -> None:
    """Before it asked loaders for `get_external_weight_memory`, vLLM saw no shared weights."""
    loaders = sys.modules["vllm.model_executor.model_loader"]
    if hasattr(loaders.BaseModelLoader, "get_external_weight_memory"):
        return
    init_device = workers.Worker.init_device

    def init_and_account(worker: Any) -> None:
        if worker.load_config.load_format != NAME:
            init_device(worker)
            return
        with loaders.get_model_loader(worker.load_config).accounting(workers, worker.vllm_config):
            init_device(worker)

    workers.Worker.init_device = init_and_account


def _teach_arguments(module: Any) -> None:
    """vLLM would take a URL for a Hub id, or hand it to Run:ai's streamer."""

    def localising(create: Any) -> Any:
        @functools.wraps(create)
        def localise_and_create(arguments: Any, *given: Any, **named: Any) -> Any:
            if str(arguments.load_format).lower() == NAME:
                from .remote_serving import localise_vllm

                localise_vllm(arguments)
                if create.__name__ == "create_engine_config":
                    _unless_changed(start_vllm)(arguments)
            return create(arguments, *given, **named)

        return localise_and_create

    for name in ("create_engine_config", "create_model_config"):
        setattr(module.EngineArgs, name, localising(getattr(module.EngineArgs, name)))
    look_offline = module.get_model_path

    def look_unless_url(model: Any, *rest: Any) -> Any:
        return model if scheme_of(str(model)) else look_offline(model, *rest)

    module.get_model_path = look_unless_url


def _unless_changed(act: Callable[[Any], None], server: str = "vllm") -> Callable[[Any], None]:
    """No change to a server may break it, in what it can do without."""

    def attempt(module: Any) -> None:
        try:
            act(module)
        except Exception as error:
            print(Misfit(server, error), file=sys.stderr)

    return attempt


def vllm() -> None:
    after_import("vllm.engine.arg_utils", _unless_changed(_teach_arguments))
    after_import("vllm.model_executor.model_loader", _unless_changed(_register_with_vllm))
    after_import("vllm.v1.worker.gpu_worker", _unless_changed(_teach_worker))


def _name_the_class(load_config: Any) -> None:
    if isinstance(load_config.load_format, str) and load_config.load_format.lower() == NAME:
        with fitting("sglang"):
            from .sglang import Loader
        load_config.load_format = Loader


def _localise_for_sglang(server_args: Any, usual: Callable[[Any], None]) -> None:
    """SGLang would replace the load format of a URL."""
    if str(server_args.load_format).lower() == NAME:
        with fitting("sglang"):
            from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view
        from .remote_serving import sglang_changes

        if changes := sglang_changes(resolving_view(server_args)):
            declare_resolution(server_args, NAME, **changes)
        _unless_changed(start_sglang, "sglang")(resolving_view(server_args))
    usual(server_args)


def sglang() -> None:
    with fitting("sglang"):
        from sglang.srt.arg_groups.choices import add_load_format_choices
        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        add_load_format_choices([NAME])
        target = "sglang.srt.configs.load_config.LoadConfig._verify_load_format"
        HookRegistry.register(target, _name_the_class, HookType.BEFORE)
        register_resolution_hook("handle_model_source_paths")(_localise_for_sglang)
