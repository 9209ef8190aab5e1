"""Every ctypes prototype, struct and constant under backends/, against the vendors' headers.

A C++ program prints what the compiler makes of each name, and that is compared with the table.
"""

import ctypes
import importlib
import itertools
import re
import shutil
import subprocess
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from importlib.util import find_spec
from pathlib import Path

import pytest
from vendor_headers import HEADERS

import devstreams.backends
from devstreams.backends.base import Api, Constant, Prototype

# A type is printed as a letter and a size, such as i4, with a star in front for each pointer.
PRELUDE = r"""
#include <cstddef>
#include <iostream>
#include <string>
#include <type_traits>

template <class T, class = void> constexpr size_t size_of = 0;
template <class T> constexpr size_t size_of<T, std::void_t<decltype(sizeof(T))>> = sizeof(T);

template <class Qualified> std::string shape() {
  using T = std::remove_cv_t<Qualified>;
  if constexpr (std::is_void_v<T> || std::is_function_v<T>) return "v";
  else if constexpr (std::is_pointer_v<T>) return "*" + shape<std::remove_pointer_t<T>>();
  else if constexpr (std::is_array_v<T>)
    return std::to_string(std::extent_v<T>) + "x" + shape<std::remove_extent_t<T>>();
  else {
    const char *kind = std::is_same_v<T, char> ? "c" : std::is_enum_v<T> ? "e"
        : std::is_floating_point_v<T> ? "f" : std::is_signed_v<T> ? "i"
        : std::is_unsigned_v<T> ? "u" : "s";
    return kind + std::to_string(size_of<T>);
  }
}

template <class R, class... A> std::string prototype(R (*)(A...)) {
  return (shape<R>() + ... + (" " + shape<A>()));
}
"""


def pattern(ctype):
    """A regular expression for the C types that `ctype` may stand for."""
    if ctype is None:
        return "v"
    size = ctypes.sizeof(ctype)
    if ctype is c_void_p:
        return rf"(\*\S+|u{size})"  # CUDA's device addresses are integers.
    if ctype is c_char_p:
        return r"\*(c1|u1|v)"
    if issubclass(ctype, ctypes._Pointer):
        return rf"\*(v|{pattern(ctype._type_)})"
    if issubclass(ctype, ctypes.Array):
        return f"{ctype._length_}x{pattern(ctype._type_)}"
    if issubclass(ctype, ctypes.Structure | ctypes.Union):
        return f"s{size}"
    code = ctype._type_
    kinds = "c" if code == "c" else "f" if code in "fd" else "ie" if code.islower() else "ue"
    return f"[{kinds}]{size}"


def fields(struct, prefix="", start=0):
    """The path, offset and type of each field, those of nested structs included."""
    for name, ctype in struct._fields_:
        offset = start + getattr(struct, name).offset
        yield prefix + name, offset, ctype
        if issubclass(ctype, ctypes.Structure | ctypes.Union):
            yield from fields(ctype, f"{prefix}{name}.", offset)


def claims(api):
    """For each entry: its name, a C++ expression, and a pattern for what that must print."""
    for symbol, argtypes, restype in api.functions.values():
        expected = " ".join(map(pattern, (restype, *argtypes)))
        yield symbol, f"prototype((decltype(&{symbol}))nullptr)", expected
    for name, value in api.constants.values():
        yield name, f"(long long)({name})", str(value)
    for name, struct in api.structs.items():
        yield name, f"sizeof({name})", str(ctypes.sizeof(struct))
        for path, offset, ctype in fields(struct):
            found = f'offsetof({name}, {path}) << " " << shape<decltype((({name} *)0)->{path})>()'
            yield f"{name}.{path}", found, f"{offset} {pattern(ctype)}"


def compile_with(vendor, source, *options):
    headers = HEADERS[vendor]
    if shutil.which("g++") is None:
        pytest.skip("reading the headers needs g++")
    if headers.flags() is None:
        pytest.skip(f"the {vendor} headers come with {headers.package}, which is not installed")
    includes = "".join(f"#include <{file}>\n" for file in headers.files)
    command = ["g++", "-std=c++17", "-w", *headers.flags(), *options, "-xc++", "-"]
    result = subprocess.run(command, input=includes + source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def disagreements(vendor, apis, folder):
    checks = [claim for api in apis for claim in claims(api)]
    lines = "".join(f'std::cout << {expression} << "\\n";\n' for _, expression, _ in checks)
    program = folder / "describe"
    # Without this macro, cuda.h hides the older versions of a function behind the newest.
    options = ("-D__CUDA_API_VERSION_INTERNAL", "-D__HIP_DISABLE_CPP_FUNCTIONS__", "-o", program)
    compile_with(vendor, f"{PRELUDE}int main() {{\n{lines}}}", *options)
    printed = subprocess.run([program], capture_output=True, text=True, check=True).stdout
    return {
        name: f"the header has {found}, and the table {expected}"
        for (name, _, expected), found in zip(checks, printed.splitlines(), strict=True)
        if not re.fullmatch(expected, found)
    }


def module_values():
    """What the modules under backends/ hold at top level, directly or in a plain container."""
    root = Path(devstreams.backends.__file__).parent
    for file in sorted(root.rglob("*.py")):
        parts = file.relative_to(root).with_suffix("").parts
        if parts[0] == "npu" and find_spec("torch_npu") is None:
            continue
        name = ".".join(("devstreams.backends", *parts)).removesuffix(".__init__")
        for value in list(vars(importlib.import_module(name)).values()):
            if type(value) is dict:
                yield from value.values()
            else:
                yield from value if type(value) in (list, tuple) else (value,)


def tables(vendor=None):
    found = {id(value): value for value in module_values() if isinstance(value, Api)}
    return [api for api in found.values() if vendor in (None, api.vendor)]


@pytest.mark.parametrize("vendor", HEADERS)
def test_the_tables_agree_with_the_headers(vendor, tmp_path):
    apis = tables(vendor)
    macros = compile_with(vendor, "", "-E", "-dM")
    renamed = dict(re.findall(r"#define (\w+) (?:\w+\()?(\1_v\d+)", macros))
    symbols = {function.symbol for api in apis for function in api.functions.values()}
    assert symbols
    # An old name stays exported with its old parameters, so only a fallback may use it.
    assert {old: new for old, new in renamed.items() if old in symbols and new not in symbols} == {}

    # A wheel's header may be older than a versioned symbol.
    declared = set(re.findall(r"\w+", compile_with(vendor, "", "-E")))
    newer = {name for name in symbols - declared if re.sub(r"_v\d+$", "", name) in declared}
    known = [
        api._replace(functions={k: f for k, f in api.functions.items() if f.symbol not in newer})
        for api in apis
    ]
    assert disagreements(vendor, known, tmp_path) == {}
    if newer:
        pytest.skip(f"all agree, but these headers are older than {', '.join(sorted(newer))}")


def test_nothing_is_declared_outside_a_table():
    apis = tables()
    assert {api.vendor for api in apis} <= set(HEADERS)
    listed = [entry for api in apis for part in api[1:] for entry in part.values()]
    structs = [struct for api in apis for struct in api.structs.values()]
    listed += [ctype for *_, ctype in itertools.chain.from_iterable(map(fields, structs))]
    for value in module_values():
        is_struct = isinstance(value, type) and issubclass(value, ctypes.Structure)
        if isinstance(value, Prototype | Constant) or (is_struct and hasattr(value, "_fields_")):
            assert value in listed


def test_each_kind_of_mistake_is_found(tmp_path):
    class Swapped(ctypes.Structure):
        _fields_ = (("id", c_int), ("type", c_int))

    functions = [
        Prototype("hipStreamQuery", (c_int,)),
        Prototype("hipEventRecord", (c_void_p,)),
        Prototype("hipStreamWaitEvent", (c_void_p, c_void_p, c_int)),
        Prototype("hipStreamGetPriority", (c_void_p, POINTER(c_size_t))),
        Prototype("hipGetErrorString", (c_int,)),
        Prototype("hipMemcpy", (c_void_p, c_void_p, c_uint, c_int)),
    ]
    wrong = Api(
        "rocm",
        {function.symbol: function for function in functions},
        {"host": Constant("hipMemoryTypeHost", 0)},
        {"hipMemLocation": Swapped},
    )
    expected = {*wrong.functions, "hipMemoryTypeHost", "hipMemLocation.id", "hipMemLocation.type"}
    assert set(disagreements("rocm", [wrong], tmp_path)) == expected
