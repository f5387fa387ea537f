"""Keeps torch.compile from quietly running the uncompiled function, which is another kernel."""

import contextlib
import sys
from collections.abc import Iterator


def _forgive() -> None:
    """Dynamo gives up for good on a function that raises while it is traced. What it has compiled stays."""
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
    from torch._dynamo.convert_frame import input_codes

    for seen in input_codes.seen:
        if code := seen():
            set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.DEFAULT, _FrameAction.DEFAULT))


@contextlib.contextmanager
def kept_compiling() -> Iterator[None]:
    """Around one call. An audit has more shapes than Dynamo's limit of eight, and some are refused."""
    if config := sys.modules.get("torch._dynamo.config"):
        for name in ("recompile_limit", "accumulated_recompile_limit"):
            setattr(config, name, 2**30)
    try:
        yield
    except Exception:
        if "torch._dynamo" in sys.modules:
            _forgive()
        raise
