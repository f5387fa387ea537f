"""Keeps torch.compile from quietly running the uncompiled function, which is another kernel."""

import contextlib
import sys
from collections.abc import Iterator


def _forgive(has_raised: bool) -> None:
    """Dynamo gives up for good on a function that it once fails to trace, as when that refuses its call.

    One that has never compiled, and has not raised, is left: it would be traced in vain at each call.
    """
    from torch._C._dynamo import eval_frame
    from torch._dynamo.convert_frame import input_codes

    usual = eval_frame._FrameAction.DEFAULT
    for seen in input_codes.seen:
        if (code := seen()) and (has_raised or eval_frame._debug_get_cache_entry_list(code)):
            eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(usual, usual))


@contextlib.contextmanager
def kept_compiling() -> Iterator[None]:
    """Around one call. An audit has more shapes than Dynamo's limit of eight."""
    if config := sys.modules.get("torch._dynamo.config"):
        for name in ("recompile_limit", "accumulated_recompile_limit"):
            setattr(config, name, 2**30)
    has_raised = True
    try:
        yield
        has_raised = False
    finally:
        if "torch._dynamo" in sys.modules:
            _forgive(has_raised)
