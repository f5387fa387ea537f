"""Tells the capture that this process is part of what only Python can see."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any


def current_capture() -> str:
    """The folder that names the capture which this process is part of, or ""."""
    return os.environ.get("ATTN_CHECK_CAPTURE", "")


def loaded_library() -> Any:
    from ._library import library  # Most processes of a run never need it.

    return library()


def note(kind: str, text: str = "") -> None:
    """src/capture/hooks.hpp lists the kinds."""
    with contextlib.suppress(OSError):  # Attaching has said that the library does not load.
        loaded_library().attn_check_capture_note(kind.encode(), text.encode(errors="replace"))


@contextlib.contextmanager
def harmless(doing: str) -> Iterator[None]:
    """A failure of ours makes the report inconclusive, and leaves the program running."""
    try:
        yield
    except Exception as error:
        note("doubt", f"{doing} failed: {error!r}")
