"""Imports a package's public names on first use."""

from importlib import import_module
from typing import Any


def export_on_first_use(namespace: dict[str, Any]) -> None:
    """Gives the package whose globals these are the names that its `_api` module lists."""
    package = namespace["__name__"]

    def load() -> None:
        api = import_module(f"{package}._api")
        namespace.update({name: getattr(api, name) for name in ("__all__", *api.__all__)})
        # The interpreter has no fast path for the names of a module that has `__getattr__`.
        namespace.pop("__getattr__", None)
        namespace.pop("__dir__", None)

    def find(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            load()
        if name not in namespace:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return namespace[name]

    def names() -> list[str]:
        load()
        return list(namespace)

    namespace.update(__getattr__=find, __dir__=names)
