"""The process from which workers for PyTorch and Python kernels are forked. The supervisor runs it by path.

It imports torch once and never touches CUDA, so that a worker lost to a fault is replaced in a moment.
Given a job, such as a function to trace, it does that instead.
"""

import os
import sys

FOLDER = os.path.dirname(os.path.realpath(__file__))


def main() -> int:
    # Neither this folder nor its parent may be searched: the parent can belong to another environment.
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != FOLDER]
    import importlib.util

    spec = importlib.util.spec_from_file_location("attn_check", os.path.join(FOLDER, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

    from attn_check._hosting import serve, serve_once

    return serve_once(*sys.argv[1:]) if sys.argv[1:] else serve()


if __name__ == "__main__":
    sys.exit(main())
