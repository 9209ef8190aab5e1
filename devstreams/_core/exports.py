"""How a package presents its public names: imported on first use, and under its own path."""

from importlib import import_module
from types import FunctionType
from typing import Any


def publish(package: str, names: dict[str, Any]) -> None:
    """Makes our classes and functions among `names` print, and pickle, as `package`'s."""
    for name, value in names.items():
        is_ours = isinstance(value, type | FunctionType) and value.__name__ == name
        if is_ours and ("._" in value.__module__ or value.__module__.startswith(f"{package}.")):
            value.__module__ = package


def export_on_first_use(namespace: dict[str, Any]) -> None:
    """Gives the package whose globals these are the names that its `_api` module lists."""
    package = namespace["__name__"]

    def load() -> None:
        api = import_module(f"{package}._api")
        names = {name: getattr(api, name) for name in api.__all__}
        publish(package, names)
        namespace.update(names, __all__=api.__all__)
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
