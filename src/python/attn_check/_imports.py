"""Changes a module when it has been imported, without importing it."""

import fnmatch
import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ._notes import harmless

Action = Callable[[ModuleType], None]


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, actions: list[Action]) -> None:
        self._loader, self._actions = loader, actions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        while self._actions:
            self._actions.pop(0)(module)


class _Finder:
    def __init__(self) -> None:
        self.actions: list[tuple[str, Action]] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        actions = [action for pattern, action in self.actions if fnmatch.fnmatchcase(name, pattern)]
        if not actions:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, actions)
                return spec  # type: ignore[no-any-return]
        return None


_finder = _Finder()


def when_imported(pattern: str, action: Action) -> None:
    """For each module whose name fits; at once, if it is there already. `action` must not raise."""
    for name in fnmatch.filter(list(sys.modules), pattern):
        if sys.modules[name]:
            action(sys.modules[name])
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.actions.append((pattern, action))


def around(module_name: str, path: str, wrapper: Callable[..., Any]) -> None:
    """Each call of a function goes to `wrapper`, with the function in front of its arguments.

    One that this version lacks is left, and so are the calls that torch.compile traces.
    """

    def patch(module: ModuleType) -> None:
        *owners, name = path.split(".")
        owner: Any = module
        for part in owners:
            owner = getattr(owner, part, None)
        function: Any = getattr(owner, name, None)
        if function is None:
            return

        @functools.wraps(function)
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            if sys.modules["torch"].compiler.is_dynamo_compiling():
                return function(*arguments, **keywords)
            return wrapper(function, *arguments, **keywords)

        replace(module, owner, name, wrapped)

    when_imported(module_name, patch)


def before(module_name: str, path: str, action: Callable[..., None]) -> None:
    """Calls `action` with the positional arguments of each call."""

    def noted(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        with harmless(f"following {path}"):
            action(*arguments)
        return function(*arguments, **keywords)

    around(module_name, path, noted)


def replace(module: ModuleType, owner: object, name: str, new: object) -> None:
    """Also in the packages above the module that have passed it on."""
    old, package = vars(owner).get(name), module.__name__
    setattr(owner, name, new)
    while owner is module and (package := package.rpartition(".")[0]):
        if old is not None and getattr(sys.modules.get(package), "__dict__", {}).get(name) is old:
            setattr(sys.modules[package], name, new)
