"""The import rules of docs/architecture.md, checked on the source."""

import ast
import collections
import graphlib
from pathlib import Path

import pytest

import devstreams as ds

ROOT = Path(ds.__file__).parent
FEATURES = {"_copies", "_fork", "_races", "_timeline", "boxed", "collectives", "kernels"}
BASE = "devstreams.backends.base"


def module_name(path):
    return ".".join(("devstreams", *path.with_suffix("").parts)).removesuffix(".__init__")


# In a checkout `backends` is a link, which `rglob` may not follow.
FILES = {*ROOT.rglob("*.py"), *(ROOT / "backends").rglob("*.py")}
TREES = {module_name(file.relative_to(ROOT)): ast.parse(file.read_text()) for file in sorted(FILES)}


def part(module):
    """`_core`, a feature, `backends.cuda` and so on, or the file's name in the top package."""
    names = module.split(".")[1:]
    return ".".join(names[: 2 if names[:1] == ["backends"] else 1])


def imports(module, *, types=True):
    """Each of our modules that it imports anywhere, with the name that it takes from there."""
    tree, for_types = TREES[module], set()
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            for_types.update(node.body)
        if not isinstance(node, ast.Import | ast.ImportFrom) or (node in for_types and not types):
            continue
        for alias in node.names:
            source = getattr(node, "module", None)
            whole = f"{source}.{alias.name}" if source else alias.name
            if whole in TREES:
                yield whole, None
            elif source in TREES:
                yield source, alias.name


def modules_in(*parts):
    return [module for module in TREES if part(module) in parts]


VENDORS = {part(module) for module in TREES if part(module).startswith("backends.")}
VENDORS -= {"backends.base"}
PORTABLE = [module for module in TREES if part(module) not in VENDORS]


def test_the_top_package_holds_only_the_public_face():
    face = {"", "__main__", "_api", "_demo", "pytest_plugin", "testing"}
    expected = {*face, *FEATURES, *VENDORS, "_core", "backends", "backends.base"}
    assert set(map(part, TREES)) == expected


def test_the_core_and_the_contract_import_no_feature_even_for_a_type():
    lower = "_core", "backends.base"
    found = [(m, other) for m in modules_in(*lower) for other, _ in imports(m)]
    assert [pair for pair in found if part(pair[1]) not in lower] == []


def test_portable_code_imports_no_vendor():
    found = [(module, other) for module in PORTABLE for other, _ in imports(module)]
    assert [pair for pair in found if part(pair[1]) in VENDORS] == []


def test_a_vendor_imports_only_public_names_and_other_backends():
    public = {"devstreams": ds.__all__, BASE: [None, *ds.backends.base.__all__]}
    wrong = [
        (module, other, name)
        for module in modules_in(*VENDORS)
        for other, name in imports(module)
        if part(other) not in VENDORS and name not in public.get(other, ())
    ]
    assert wrong == []


def assert_no_cycle(graph):
    try:
        assert len([*graphlib.TopologicalSorter(graph).static_order()]) >= len(graph)
    except graphlib.CycleError as error:
        pytest.fail(" <- ".join(error.args[1]))


def test_no_modules_import_each_other():
    assert_no_cycle({m: {other for other, _ in imports(m, types=False)} for m in TREES})


def test_in_portable_code_that_holds_for_types_too():
    graph = {module: {other for other, _ in imports(module)} for module in PORTABLE}
    graph["devstreams"] = set()  # It imports its names on first use.
    graph["devstreams._core.stream"].remove("devstreams._core.event")  # `record_event` returns one.
    assert_no_cycle(graph)


def test_no_features_import_each_other():
    graph = collections.defaultdict(set)
    for module in modules_in(*FEATURES):
        graph[part(module)] |= {part(other) for other, _ in imports(module)} - {part(module)}
    assert_no_cycle(graph)


def test_portable_code_never_asks_which_vendor_it_has():
    names = {name.removeprefix("backends.") for name in VENDORS} - {"cpu"}
    asking = [
        f"{module}: {ast.unparse(node)}"
        for module in modules_in("_core", *FEATURES)
        for node in ast.walk(TREES[module])
        if isinstance(node, ast.Compare)
        and any(getattr(inner, "value", None) in [*names] for inner in ast.walk(node))
    ]
    assert asking == []


def test_no_two_classes_have_one_name():
    classes = [n.name for t in TREES.values() for n in ast.walk(t) if isinstance(n, ast.ClassDef)]
    assert [name for name, count in collections.Counter(classes).items() if count > 1] == []


def test_torchs_private_names_stand_only_where_they_are_probed():
    gathered = "devstreams._core.private", "devstreams.backends.gpu.private"
    python = {
        "_replace",
        "_asdict",
        "_fields_",
        "_type_",
        "_getframe",
        "_CFuncPtr",
        "_get_running_loop",
        "_objects",
    }
    nodes = [(module, node) for module, tree in TREES.items() for node in ast.walk(tree)]
    ours = {
        getattr(node, "attr", None) or getattr(node, "id", None) or node.name
        for module, node in nodes
        if (
            isinstance(getattr(node, "ctx", None), ast.Store)
            and not isinstance(node, ast.Tuple | ast.List | ast.Starred | ast.Subscript)
        )
        or isinstance(node, ast.FunctionDef)
    }
    used = [(module, node.attr) for module, node in nodes if isinstance(node, ast.Attribute)]
    used += [
        (module, name)
        for module, node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom) and " torch" in ast.unparse(node)
        for name in ast.unparse(node).replace(".", " ").split()
    ]
    stray = {
        (module, name)
        for module, name in used
        if name.startswith("_") and not name.endswith("__") and module not in gathered
        if name not in ours | python
    }
    assert stray == set()
