"""`export` writes what docs/archive-format.md says, or nothing."""

import ast
import gc
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import archives
import pytest
import torch

from devstreams import kernels

SPLIT = archives.SIGNATURES["split"]


@pytest.fixture
def export(functions, tmp_path):
    def export(fn=functions.split, **changes):
        options = {"signature": SPLIT, "constants": {"BLOCK": 256}, "outputs": ["high", "low"]}
        kernels.export(tmp_path / "k.zip", fn, **{**options, "targets": ["cuda:90"], **changes})
        return archives.read_zip(tmp_path / "k.zip")

    return export


def conditions(members, name="split"):
    variants = archives.description_of(members, name)["variants"]
    return [(sorted(each["multiple_of"]), each["equal_to"]) for each in variants]


def test_the_layout_is_that_of_the_native_runtime(export):
    members = export(targets=["cuda:90", "cuda:80", "rocm:gfx942"], grid=(4,))
    description = archives.description_of(members, "split")
    assert (description["format_version"], description["grid"]) == (1, [4, 1, 1])
    assert {each["name"]: each["type"] for each in description["parameters"]} == SPLIT
    general = {each["target"]: each for each in description["variants"] if not each["multiple_of"]}
    assert general["cuda:90"]["file"] == "split.cubin"
    assert general["rocm:gfx942"]["file"] == "split.hsaco"
    assert general["cuda:80"]["file"] != "split.cubin"
    for variant in description["variants"]:
        assert members[f"kernels/data/triton/split/{variant['file']}"].startswith(b"\x7fELF")


def test_variants_run_from_the_aligned_to_the_general(export):
    pointers = ["high", "low", "x"]
    aligned = [names for names, _ in conditions(export())]
    assert aligned == [["high", "low", "n", "x"], pointers, ["n"], []]


def test_an_integer_whose_alignment_changes_nothing_is_left_free(export, functions):
    members = export(functions.affine, signature=archives.AFFINE, outputs=["out"])
    assert {name for names, _ in conditions(members, "affine") for name in names} == {
        "x", "y", "out", "n"
    }  # fmt: skip


def test_a_promised_alignment_holds_in_every_variant(export):
    assert conditions(export(signature={**SPLIT, "x": "*fp32:16"}))[-1] == (["x"], {})


def test_an_example_adds_the_variant_that_the_jit_would_compile(export):
    x = torch.empty(8, device="meta")
    assert (["high", "low"], {"n": 1}) in conditions(export(examples=[(x, x[1:], x[4:], 1)]))


def test_a_matrix_product_has_variants_for_odd_sizes_and_transposes(export, functions):
    members = export(
        functions.matmul, signature=archives.MATMUL, constants={"TILE": 16}, outputs=["c"]
    )
    stored, tensors = conditions(members, "matmul"), ["a", "b", "c"]
    rows, transposed = {"stride_ak": 1, "stride_bn": 1}, {"stride_ak": 1, "stride_bk": 1}
    assert ([*tensors, "k", "n", "stride_am", "stride_bk"], rows) in stored
    assert (tensors, rows) in stored
    assert (tensors, transposed) in stored


def test_a_stride_that_must_keep_its_type_is_never_compiled_in(export, functions):
    strides = dict.fromkeys(["stride_xm", "stride_xn", "stride_om", "stride_on"], "i64")
    signature, constants = {"x": "*fp32", "out": "*fp32", **strides}, {"SHAPE": (1, 16)}
    members = export(functions.widened, signature=signature, constants=constants, outputs=["out"])
    stored = conditions(members, "widened")
    assert {name for _, ones in stored for name in ones} == {"stride_xm", "stride_om"}
    assert (["out", "stride_om", "stride_xm", "x"], {}) in stored
    assert archives.description_of(members, "widened")["constants"] == {"SHAPE": [1, 16]}


def test_each_way_of_passing_none_that_compiles_is_stored(export, functions):
    signature = dict.fromkeys(["out", "weight", "bias"], "*fp32")
    members = export(functions.normalise, signature=signature, constants={}, outputs=["out"])
    general = [set(nones) for aligned, nones in conditions(members, "normalise") if not aligned]
    assert general == [{"weight", "bias"}, {"weight"}, set()]


def test_a_pointer_is_required_only_if_every_launch_follows_it(export, functions):
    signature = dict.fromkeys(functions.gated.arg_names, "*fp32")
    members = export(functions.gated, signature=signature, constants={}, outputs=["out"])
    assert archives.description_of(members, "gated")["required"] == ["out"]


def test_an_example_with_none_allows_it_at_any_alignment(export, functions):
    options = {"signature": {"out": "*fp32", "bias": "*fp32"}, "constants": {}, "outputs": ["out"]}
    members = export(functions.renamed, **options, examples=[(torch.empty(1), None)])
    assert conditions(members, "renamed")[:2] == [(["out"], {"bias": None}), ([], {"bias": None})]


def test_exporting_again_adds_or_replaces_a_kernel(export, tmp_path):
    (tmp_path / "k.zip").touch(0o600)
    export(targets=["rocm:gfx942"])
    export(name="wide", constants={"BLOCK": 512})
    members = export()
    assert archives.description_of(members, "wide")["constants"] == {"BLOCK": 512}
    assert archives.description_of(members, "split")["constants"] == {"BLOCK": 256}
    assert not any(name.endswith(".hsaco") for name in members)
    before = (tmp_path / "k.zip").read_bytes()
    export()
    assert (tmp_path / "k.zip").read_bytes() == before
    assert (tmp_path / "k.zip").stat().st_mode & 0o777 == 0o600


def test_another_file_is_never_overwritten(export, tmp_path):
    before = archives.write_zip(tmp_path / "k.zip", {"thesis.txt": "precious"}).read_bytes()
    with pytest.raises(kernels.ArchiveError, match="not a kernel archive"):
        export()
    assert (tmp_path / "k.zip").read_bytes() == before


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"fn": len}, TypeError, "triton.jit"),
        ({"targets": "cuda:90"}, TypeError, "list of strings"),
        ({"targets": []}, ValueError, "empty"),
        ({"targets": ["cuda:sm_90"]}, ValueError, "such as 'cuda:90'"),
        ({"targets": ["cuda:90", "cpu"]}, ValueError, "cannot compile for 'cpu'"),
        ({"outputs": ["n"]}, ValueError, "not among the pointers"),
        ({"outputs": ["low", "low"]}, ValueError, "repeat"),
        ({"signature": {**SPLIT, "m": "i32"}}, ValueError, r"names \['m'\]"),
        ({"signature": {**SPLIT, "n": "int"}}, ValueError, "type 'int'"),
        ({"signature": {**SPLIT, "n": int}}, TypeError, "must be a string"),
        ({"signature": {**SPLIT, "BLOCK": "i32"}}, ValueError, "'BLOCK' is a constant"),
        ({"constants": None}, ValueError, "'BLOCK' needs a type .* or a value"),
        ({"grid": (-1,)}, ValueError, "negative"),
        ({"num_warps": 3}, ValueError, "num_warps"),
        ({"name": "../x"}, ValueError, "name"),
        ({"name": "größe"}, ValueError, "ASCII"),
        ({"examples": [(1, 2)]}, TypeError, r"examples\[0\]"),
        ({"constants": {"BLOCK": 100}}, Exception, "power of 2"),
    ],
)
def test_bad_input_leaves_no_file(export, tmp_path, change, error, message):
    with pytest.raises(error, match=message):
        export(**change)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def pauses_in_parsing():
    """Lets other threads run in the middle of `ast.parse`, as a collection's finalizers do."""

    def pause(phase, info):
        if (caller := sys._getframe().f_back) and caller.f_code is ast.parse.__code__:
            time.sleep(0.001)

    thresholds = gc.get_threshold()
    gc.set_threshold(100, 1000, 1000)
    gc.callbacks.append(pause)
    yield
    gc.callbacks.remove(pause)
    gc.set_threshold(*thresholds)


@pytest.mark.usefixtures("pauses_in_parsing")
def test_exports_to_one_file_at_the_same_time_all_arrive(export, tmp_path):
    export()
    names = [f"kernel{number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: export(name=name), names))
    members = archives.read_zip(tmp_path / "k.zip")
    assert [archives.description_of(members, name)["format_version"] for name in names] == [1] * 8
