"""The entry points that vLLM and SGLang call in each of their processes.

They import nothing that the server has not imported, so one that does not use them pays nothing.
"""

import contextlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAME = "weightfs"
TESTED = {"vllm": "0.26 and 0.36", "sglang": "0.5.23 and 1.0.1"}


class Misfit(RuntimeError):
    def __init__(self, server: str, why: object) -> None:
        version = getattr(sys.modules[server], "__version__", "of this version")
        super().__init__(
            f"--load-format {NAME} does not fit {server} {version}, whose private interface has "
            f"changed ({why}). It was tested with {TESTED[server]}; upgrade weightfs, or use "
            "another load format"
        )


@contextlib.contextmanager
def fitting(server: str) -> Iterator[None]:
    """For looking up what is private to SERVER."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise Misfit(server, error) from error


def expect(cls: type, **methods: str) -> None:
    """Each of METHODS has to start with those parameters."""
    for name, words in methods.items():
        found = list(inspect.signature(getattr(cls, name)).parameters)
        if found[: len(words.split())] != words.split():
            raise TypeError(f"{cls.__name__}.{name} takes {', '.join(found)}")


class _AfterImport:
    """A finder that calls ACT with the module called NAME, once that has been imported."""

    def __init__(self, name: str, act: Callable[[Any], None]) -> None:
        self._name, self._act = name, act
        self._is_searching = False

    def find_spec(self, name: str, *rest: object) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._act(module)

            vars(spec.loader)["exec_module"] = execute_and_act
        return spec


def _after_import(name: str, act: Callable[[Any], None]) -> None:
    if name in sys.modules:
        act(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, act))


def _register_with_vllm(loaders: Any) -> None:
    class Chooser(loaders.BaseModelLoader):  # type: ignore[misc]
        def __new__(cls, load_config: Any) -> Any:
            with fitting("vllm"):
                from ._vllm import Loader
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


def _unless_changed(act: Callable[[Any], None]) -> Callable[[Any], None]:
    """No change to a server may break it for those who do not use the plug-in."""

    def attempt(module: Any) -> None:
        try:
            act(module)
        except Exception as error:
            print(Misfit("vllm", error), file=sys.stderr)

    return attempt


def vllm() -> None:
    _after_import("vllm.model_executor.model_loader", _unless_changed(_register_with_vllm))
    _after_import("vllm.v1.worker.gpu_worker", _unless_changed(_teach_worker))


def _name_the_class(load_config: Any) -> None:
    if isinstance(load_config.load_format, str) and load_config.load_format.lower() == NAME:
        with fitting("sglang"):
            from ._sglang import Loader
        load_config.load_format = Loader


def sglang() -> None:
    with fitting("sglang"):
        from sglang.srt.arg_groups.choices import add_load_format_choices
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        add_load_format_choices([NAME])
        target = "sglang.srt.configs.load_config.LoadConfig._verify_load_format"
        HookRegistry.register(target, _name_the_class, HookType.BEFORE)
