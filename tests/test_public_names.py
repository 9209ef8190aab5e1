"""Every public name is enough for `help()`, prints under its public path, and exports its types."""

import importlib
import inspect
import pickle
import sys
import typing
from pathlib import Path

import pytest

import devstreams as ds

PACKAGES = ["", ".boxed", ".collectives", ".kernels", ".testing"]
PACKAGES += [f".backends.{name}" for name in ("base", "cpu", "cuda", "npu", "rocm")]
MODULES = [importlib.import_module(f"devstreams{name}") for name in PACKAGES]
PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in MODULES
    for name in module.__all__
    if inspect.isfunction(value := getattr(module, name))
    or (inspect.isclass(value) and not typing.get_origin(value))
}
each_name = pytest.mark.parametrize("path", PUBLIC)


def functions_of(value):
    """A function, or the public methods and properties that a class defines."""
    if inspect.isfunction(value):
        return [value]
    members = [each for name, each in vars(value).items() if not name.startswith("_")]
    found = [getattr(each, "fget", getattr(each, "__func__", each)) for each in members]
    return [each for each in found if inspect.isfunction(each)]


@each_name
def test_it_has_a_docstring(path):
    value = PUBLIC[path]
    for each in (value, *functions_of(value)):
        inherited = each is not value and inspect.getdoc(getattr(value, each.__name__))
        assert len((each.__doc__ or inherited or "").split()) >= 4, each


@each_name
def test_it_prints_and_pickles_under_a_public_path(path):
    value = PUBLIC[path]
    assert PUBLIC.get(f"{value.__module__}.{value.__qualname__}") is value
    assert pickle.loads(pickle.dumps(value)) is value


def classes_in(hint):
    if isinstance(hint, list):
        return [each for item in hint for each in classes_in(item)]
    return [typing.get_origin(hint) or hint, *classes_in(list(typing.get_args(hint)))]


@each_name
def test_the_types_that_it_takes_and_gives_are_exported(path):
    for function in functions_of(PUBLIC[path]):
        hints = typing.get_type_hints(function, localns={"Event": ds.Event})
        for each in classes_in(list(hints.values())):
            if inspect.isclass(each) and each.__module__.startswith("devstreams"):
                assert each in PUBLIC.values(), function


def test_an_error_prints_under_its_public_path_whichever_package_is_imported_first(run_python):
    program = """
        import traceback
        from devstreams import kernels
        print(*(kind.__module__ for kind in kernels.ArchiveError.__mro__[:3]))
    """
    assert set(run_python(program).split()) == {"devstreams.kernels", "devstreams", "builtins"}


def test_the_reference_lists_every_name_for_users():
    reference = (Path(__file__).parent.parent / "docs" / "api.md").read_text()
    names = [
        name for package in PACKAGES[:5] for name in sys.modules[f"devstreams{package}"].__all__
    ]
    assert [name for name in names if name not in reference] == []
