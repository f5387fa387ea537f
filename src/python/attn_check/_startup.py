"""Attaches a capture to this process, and follows the libraries that the program imports."""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from ._imports import before, when_imported
from ._notes import harmless, loaded_library, note


def _note_rank(group: Any = None, *_: Any) -> None:
    if group is not None:
        note("rank", str(group.rank()))


@functools.cache
def _follow_torch() -> Callable[[], None]:
    """Returns what to call when a capture begins."""
    before("torch.amp.grad_scaler", "GradScaler._lazy_init_scale_growth_tracker", lambda *_: note("scaler"))
    before("deepspeed.runtime.fp16.loss_scaler", "DynamicLossScaler.update_scale", lambda *_: note("step"))
    before("torch.distributed.distributed_c10d", "_update_default_pg", _note_rank)

    from . import _flex_watch, _library_watch
    from ._graphs import Graphs
    from ._places import Places

    _flex_watch.follow()
    _library_watch.follow()
    places = Places()
    Graphs(places).follow()
    before("torch.optim.optimizer", "Optimizer.__init__", lambda *_: places.expect_steps())

    def finish(*_: Any) -> None:
        loaded_library().attn_check_capture_finish(0)

    # multiprocessing leaves its forked children by _exit, which runs no handler.
    before("os", "_exit", finish)
    atexit.register(_library_watch.note_extensions)
    atexit.register(finish)

    def begin() -> None:
        places.count_anew()
        _flex_watch.note_earlier_compilations()

    return begin


def attach(torch: ModuleType) -> None:
    try:
        loaded_library().attn_check_capture_attach(os.fsencode(os.path.dirname(torch.__file__ or "")))
    except OSError as error:
        print(f"attn-check: this process is not watched: {error}", file=sys.stderr)
        return
    with harmless("following PyTorch"):
        begin = _follow_torch()
        begin()
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            note("rank", str(torch.distributed.get_rank()))


def _wrap(name: str, kernel: str, module: ModuleType) -> None:
    """Replaces the function that `--watch name` means."""
    with harmless(f"--watch {name}"):
        from ._watch import wrap_attribute

        stated = {key: os.environ.get(f"ATTN_CHECK_CAPTURE_{key.upper()}") for key in ("causal", "scale")}
        layout = os.environ.get("ATTN_CHECK_CAPTURE_LAYOUT") or None
        wrap_attribute(
            module, name, kernel, layout, {key: float(text) for key, text in stated.items() if text}
        )


def _is_main(place: str) -> bool:
    if place == "__main__":
        return True
    module = (
        sys.orig_argv[sys.orig_argv.index("-m") + 1 :][:1]
        if sys.argv[0] == "-m" and "-m" in sys.orig_argv
        else []
    )
    return module == [place] or os.path.basename(sys.argv[0]) in (os.path.basename(place), place + ".py")


def _watch_in_main(names: list[str]) -> None:
    """The script is never imported, so its own lines are followed until it has defined the functions."""

    def on_line(frame: FrameType, _event: str, _argument: Any) -> Any:
        for name in [name for name in names if name.rpartition(":")[2].split(".")[0] in frame.f_globals]:
            names.remove(name)
            _wrap(name, "", sys.modules[frame.f_globals["__name__"]])
        if not names and sys.gettrace() is on_call:
            sys.settrace(None)
        return on_line if names else None

    def on_call(frame: FrameType, _event: str, _argument: Any) -> Any:
        is_script = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
        return on_line if is_script else None

    sys.settrace(on_call)


def start() -> None:
    """Runs before the program's first line."""
    when_imported("torch", attach)
    in_main = []
    for name in filter(None, os.environ.get("ATTN_CHECK_CAPTURE_WATCH", "").split("\n")):
        place, _, function = name.removeprefix("py:").rpartition(":")
        is_file = place.endswith(".py")
        module = os.path.basename(place).removesuffix(".py") if is_file else place
        if _is_main(place):
            in_main.append(name)
        if place != "__main__":
            kernel = f"{place}:{function}" if is_file else f"py:{place}:{function}"
            when_imported(module, functools.partial(_wrap, name, kernel))
    if in_main:
        _watch_in_main(in_main)
