"""Binaries that triton-ascend has made to loop over programs, or to merge them.

The rules are those of its 3.6.0.post4 wheel: `prepareGrid` and `ArgLayout` in launcher_args.h, and
`make_launch_spec` in launcher.py.
"""

import json
import math

import archives
import npu_binaries
import pytest
import torch
from runtimes.cann.controls import simulator

import devstreams as ds

pytestmark = pytest.mark.ds_backends("npu")

CUBE_CORES, VECTOR_CORES = 24, 48
MAGIC = {"aiv": 0x41415246, "mix": 0x43554245}

# The loop that bishengir-compile adds. Each program counts its visits.
LOOPING = r"""
#include <stddef.h>
#include <stdint.h>
const uint32_t magic = %d;
typedef struct { void *ffts, *lock, *workspace, *x; int32_t grid[3]; } Packed;

void entry(uint32_t block, Packed *packed, void *(*touch)(const void *, size_t)) {
    int programs = packed->grid[0] * packed->grid[1] * packed->grid[2];
    int32_t *x = touch(packed->x, programs * sizeof *x);
    for (int program = block; program < programs; program += %d)
        x[program]++;
}
"""

# Writes the count of blocks, then the words that follow `out` in the arguments.
REPORTING = r"""
#include <stdint.h>
#include <string.h>
typedef struct { void *hidden[%d], *out; int32_t rest[7]; } Packed;

void entry(uint32_t block, Packed *packed, void *(*touch)(const void *, size_t)) {
    int32_t *out = touch(packed->out, 8 * sizeof *out);
    out[0]++;
    memcpy(out + 1, packed->rest, sizeof packed->rest);
}
"""


def contract(*transforms, **changes):
    listed = [
        {"order": order, "kind": kind, "axis": axis, "factor": factor, "persistent_coverage": loops}
        for order, (kind, axis, factor, loops) in enumerate(transforms)
    ]
    names = ["originalGridX", "originalGridY"]
    fields = {"version": 2, "hidden_argument_order": names, "transforms": listed, **changes}
    return {"program_grid_mapping_applied": True, "program_grid_transforms": fields}


def coalesced(axis, factor, *, ceil):
    keys = "row_coalescing_applied", "coalesce_axis", "coalesce_factor", "coalesce_grid_ceil_div"
    return dict(zip(keys, (True, axis, factor, ceil), strict=True))


@pytest.fixture
def from_cache(tmp_path):
    """Loads a folder like those of triton-ascend's cache."""

    def from_cache(source, declared="", arch="Ascend910B1", **metadata):
        simulator()
        target = {"backend": "npu", "arch": arch, "warp_size": 0}
        metadata = {"name": "entry", "target": target, "mix_mode": "aiv", **metadata}
        (tmp_path / "k.json").write_text(json.dumps(metadata))
        (tmp_path / "k.npubin").write_bytes(archives.shared_object(source))
        (tmp_path / "k.ttir").write_text(
            f"tt.func public @entry(%x: !tt.ptr<i32>{declared}) {{\n"
            "  tt.store %x, %c : !tt.ptr<i32>\n  tt.return\n}"
        )
        return ds.kernels.load(tmp_path)

    return from_cache


def visits(kernel, grid):
    x = torch.zeros(math.prod(grid), dtype=torch.int32, device="npu")
    kernel[grid](x)
    return x.cpu().unique().tolist()


def report(kernel, grid, *arguments):
    out = torch.zeros(8, dtype=torch.int32, device="npu")
    kernel[grid](out, *arguments)
    return out.tolist()


@pytest.mark.parametrize("grid", [(5,), (49,), (200,), (7, 5, 3), (70_000,)], ids=str)
@pytest.mark.parametrize(("mode", "cores"), [("aiv", VECTOR_CORES), ("mix", CUBE_CORES)])
def test_a_binary_that_loops_runs_each_program_once(from_cache, mode, cores, grid):
    kernel = from_cache(LOOPING % (MAGIC[mode], cores), auto_blockify_enabled=True, mix_mode=mode)
    assert visits(kernel, grid) == [1]


def test_the_cores_that_the_compiler_was_limited_to_are_used(from_cache, monkeypatch):
    monkeypatch.setenv("NPU_DEVICE_LIMIT", "14, 28")
    kernel = from_cache(LOOPING % (MAGIC["aiv"], 28), auto_blockify_enabled=True)
    assert visits(kernel, (100,)) == [1]
    context = ["Ascend910B1", 20, [True, 10, 20], None]
    source = LOOPING % (MAGIC["aiv"], 20)
    kernel = from_cache(source, auto_blockify_enabled=True, block_compile_context=context)
    assert visits(kernel, (100,)) == [1]


@pytest.mark.parametrize("limit", ["14", "0,0", "32,64"])
def test_a_bad_limit_on_the_cores_is_refused(from_cache, monkeypatch, limit):
    monkeypatch.setenv("NPU_DEVICE_LIMIT", limit)
    with pytest.raises(ValueError, match=f"NPU_DEVICE_LIMIT={limit} "):
        from_cache(LOOPING % (MAGIC["aiv"], 1), auto_blockify_enabled=True)


@pytest.mark.parametrize(
    ("transforms", "loops", "grid", "told", "blocks"),
    [
        ([("ceil_div", 1, 16, False)], False, (3, 40, 2), [3, 3, 2], 18),
        ([("ceil_div", 0, 2, False)], True, (201, 1, 1), [101, 1, 1], VECTOR_CORES),
        ([("ceil_div", 0, 64, True)], False, (100_000, 5, 1), [9, 5, 1], 45),
        ([("ceil_div", 0, 64, True)], False, (65, 1, 1), [2, 1, 1], 2),
        (
            [("ceil_div", 1, 16, False), ("ceil_div", 0, 4, True)],
            False,
            (99, 64, 1),
            [12, 4, 1],
            48,
        ),
        ([("ceil_div", 0, 64, True)], False, (640, 50, 1), [1, 50, 1], 50),
        ([("cap", 0, 8, False)], True, (1000, 1, 1), [8, 1, 1], 8),
    ],
)
def test_merged_programs_get_both_grids(from_cache, transforms, loops, grid, told, blocks):
    declared = ", %n: i32, %originalGridX: i32, %originalGridY: i32"
    metadata = contract(*transforms)
    kernel = from_cache(REPORTING % 3, declared, auto_blockify_enabled=loops, **metadata)
    assert kernel.signature == {"x": "*i32", "n": "i32"}
    assert report(kernel, grid, 77) == [blocks, 77, *grid[:2], *told, 0]


@pytest.mark.parametrize(("ceil", "size"), [(True, 17), (False, 24)])
def test_coalesced_rows_shorten_the_grid(from_cache, ceil, size):
    kernel = from_cache(REPORTING % 3, **coalesced(1, 8, ceil=ceil))
    assert report(kernel, (2, size))[:4] == [6, 2, 3, 1]


@pytest.mark.parametrize(
    ("metadata", "grid", "reason"),
    [
        (coalesced(0, 8, ceil=False), (20,), "a multiple of 8"),
        (coalesced(0, 2, ceil=True), (140_000,), "70000 blocks; the limit is 65535"),
        (contract(("cap", 0, 8, False)), (4, 2), "must be 1 except"),
    ],
)
def test_a_grid_that_the_binary_cannot_take_is_refused(tmp_path, metadata, grid, reason):
    members = npu_binaries.members_for("k", REPORTING % 3, {"x": "*i32"}, ["x"], metadata=metadata)
    kernel = ds.kernels.load(archives.write_zip(tmp_path / "k.zip", members))
    out = torch.zeros(8, dtype=torch.int32, device="npu")
    version = out._version
    with pytest.raises(ValueError, match=reason):
        kernel[grid](out)
    kernel[0](out)
    assert (out.tolist(), out._version) == ([0] * 8, version)


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({"block_batching": {"compile_status": "REWRITTEN"}}, "block batching"),
        ({"auto_blockify_size": 4}, "old compiler"),
        ({"program_grid_mapping_applied": True}, "no program_grid_transforms"),
        ({"program_grid_transforms": "{}"}, "only version 2"),
        (contract(("ceil_div", 0, 2, False), version=3), "only version 2"),
        (contract(), "lists no transforms"),
        (contract(("shuffle", 0, 2, False)), "does not know"),
        (contract(("ceil_div", 0, 0, False)), "does not know"),
        (coalesced(-1, 2, ceil=True), "does not know"),
    ],
)
def test_metadata_that_a_launch_cannot_honour_is_refused(from_cache, metadata, reason):
    with pytest.raises(ds.kernels.ArchiveError, match=reason):
        from_cache(REPORTING % 3, ", %a: i32, %b: i32", **metadata)


def test_an_ir_without_the_hidden_parameters_is_refused(from_cache):
    with pytest.raises(ds.kernels.ArchiveError, match="lacks the 2 last parameters"):
        from_cache(REPORTING % 3, ", %n: i32", **contract(("ceil_div", 0, 2, False)))


def test_a_binary_with_no_metadata_is_refused(tmp_path):
    members = archives.model(archives.node(archives.VALUES, 4))
    members[f"model/data/triton/{archives.NAME}/affine.npubin"] = b"\x7fELF"
    with pytest.raises(ds.kernels.ArchiveError, match=r"put affine\.ttir and \.json"):
        ds.kernels.load(archives.write_zip(tmp_path / "m.pt2", members))


@pytest.mark.parametrize(
    ("chip", "hidden"),
    [
        ("Ascend910_9391", 3),
        ("Ascend910A", 2),
        ("Ascend950PR_9599", 2),
        ("Ascend960", 2),
        ("Ascend910_9699", 2),
    ],
)
def test_only_some_chips_take_an_ffts_address(from_cache, chip, hidden):
    simulator().simRenameChip(chip.encode())
    try:
        kernel = from_cache(REPORTING % hidden, arch=chip)
    finally:
        simulator().simRenameChip(b"")
    assert report(kernel, (3, 2))[:4] == [6, 3, 2, 1]
