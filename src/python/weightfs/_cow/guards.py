"""What has to be in place in torch before any storage is shared."""

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import first_write, holdings, operators
from .report import Unshared
from .wrapping import wrap


def _empty_cache(real: Any) -> Any:
    holdings.sweep()
    return real()


def _after_step(*_: object) -> None:
    if not torch.compiler.is_compiling():
        holdings.sweep()


def _before_graphs(real: Any, *given: Any, **named: Any) -> Any:
    holdings.stop("a CUDA graph needs weights whose addresses never change")
    return real(*given, **named)


def leave_uncompiled(*functions: Any) -> None:
    """Between the graphs of a compiled function, torch.compile would make more of these."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


@functools.cache
def _try_installing() -> str:
    try:
        wrap(torch.cuda.CUDAGraph, "capture_begin", _before_graphs)
        # Inductor's first run of a graph allocates in the graph's pool, and checks what is there.
        wrap(torch._C, "_cuda_beginAllocateCurrentThreadToPool", _before_graphs)
        wrap(torch._C, "_cuda_emptyCache", _empty_cache)
        register_optimizer_step_post_hook(_after_step)
        # The first stands for all that `wrap` makes.
        leave_uncompiled(torch.cuda.CUDAGraph.capture_begin, _after_step)
        operators.correct()
        first_write.install()
    except (AttributeError, RuntimeError) as error:
        return f"torch {torch.__version__} is not as weightfs knows it: {error}"
    except OSError as error:
        return str(error)
    return ""


def install() -> None:
    """Once in a process. Raises Unshared for a torch that lacks what is needed to share safely."""
    with holdings.locked():
        if obstacle := _try_installing():
            raise Unshared(obstacle)
