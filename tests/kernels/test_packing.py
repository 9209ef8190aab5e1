"""What a launch hands to the driver, against the metadata of real `.cubin` and `.hsaco` files."""

import struct
from pathlib import Path

import archives
import pytest
import torch
from recording_gpu import RecordingGpu

from devstreams import kernels
from devstreams._core import registry

HERE = Path(__file__).parent
WARP_SIZES = {"cuda:90": 32, "rocm:gfx942": 64, "rocm:gfx1100": 32}
HIDDEN = [bytes(8), bytes(8)]
every_target = pytest.mark.parametrize("stored", WARP_SIZES)


@pytest.fixture
def gpu(gcc, tmp_path, monkeypatch):
    """`gpu(target)` makes a recording GPU of that kind the default device."""
    library = tmp_path / "driver.so"
    library.write_bytes(archives.shared_object((HERE / "recording_driver.c").read_text()))

    def gpu(target):
        backend = RecordingGpu(library, target)
        monkeypatch.setattr(registry, "default", backend)
        return backend

    return gpu


def packed(codes, *values):
    values = [value.data_ptr() if torch.is_tensor(value) else value for value in values]
    return [struct.pack(code, value) for code, value in zip(codes, values, strict=True)] + HIDDEN


@every_target
def test_every_type_lies_where_the_binary_expects_it(gpu, functions, exported, stored):
    path, backend = exported(functions, "scalars", stored, None), gpu(stored)
    kernel, members = kernels.load(path), archives.read_zip(path)
    out = torch.empty(13, dtype=torch.float64)
    # The first launch takes the checked route, and the second the generated one.
    for sign in (1, -1):
        values = [
            True,
            2 * sign,
            out,
            3 * sign,
            1.5,
            sign << 40,
            200,
            2.0,
            5,
            0.1,
            6,
            0.25,
            sign,
            7,
        ]
        kernel[3, 4, 5](*values)
        values[7] = 0x4000  # 2.0 in bf16
        binary = members[backend.launched(members)]
        assert backend.parameters(binary) == packed("?bPheqBHHdIfiQ", *values)
        assert list(backend.last.sizes) == [3, 4, 5, 4 * WARP_SIZES[stored], 1, 1, 0]
    for wrong in ({1: 128}, {4: 7e4}, {11: 1e39}, {13: -1}):
        kernel[1](*values)
        with pytest.raises(ValueError, match="takes"):
            kernel[1](*(wrong.get(index, value) for index, value in enumerate(values)))


@every_target
def test_an_archive_of_format_1_loads_and_each_launch_picks_its_variant(gpu, stored):
    """Users' archives must open in every later release. Never write this file again."""
    backend, members = gpu(stored), archives.read_zip(HERE / "format-1.zip")
    kernel = kernels.load(HERE / "format-1.zip", "affine")
    assert (kernel.grid, kernel.constants, kernel.outputs) == ((4, 1, 1), {"BLOCK": 256}, ("out",))
    variants = archives.description_of(members, "affine")["variants"]
    files = [each["file"] for each in variants if each["target"] == stored]
    x, out = torch.empty(1024), torch.empty(1024)
    odd = x[1:]
    cases = [(x, None, 16), (x, None, 15), (odd, None, 16), (x, x, 16), (x, x, 15), (x, odd, 16)]
    for (first, y, n), file in [*zip(cases, files, strict=True)] * 3:
        assert kernel(first, 0.5, y, -32, out, 1 << 40, n)[0] is out
        name = backend.launched(members)
        assert name == f"kernels/data/triton/affine/{file}"
        expected = packed("PfPiPqi", first, 0.5, x if y is None else y, -32, out, 1 << 40, n)
        if y is None:
            del expected[2]
        assert backend.parameters(members[name]) == expected
    assert kernels.load(HERE / "format-1.zip", "programs").signature == {"out": "*i32"}


@pytest.mark.parametrize(
    ("stored", "device", "runs"),
    [
        ("cuda:80", "cuda:86", True),
        ("cuda:86", "cuda:80", False),
        ("cuda:80", "cuda:90", False),
        ("cuda:100", "cuda:103", False),
        ("rocm:gfx942", "rocm:gfx90a", False),
        ("cuda:90", "rocm:gfx942", False),
    ],
)
def test_only_a_compatible_target_is_chosen(gpu, functions, exported, stored, device, runs):
    path = exported(functions, "programs", stored, None)
    gpu(device)
    if runs:
        assert kernels.load(path).name == "programs"
    else:
        with pytest.raises(kernels.ArchiveError, match=f"no binary for {device}; it has {stored}"):
            kernels.load(path)


@every_target
def test_none_is_refused_for_a_pointer_that_the_kernel_follows(gpu, functions, exported, stored):
    path, x = exported(functions, "affine", stored, None), torch.empty(16)
    gpu(stored)
    kernel = kernels.load(path)
    for _ in range(2):
        assert kernel[1](x, 1.0, None, 0, x, 0, 16)[0] is x
        with pytest.raises(TypeError, match="x must be a tensor, not None"):
            kernel[1](None, 1.0, x, 0, x, 0, 16)
        with pytest.raises(TypeError, match="out must be a tensor, not None"):
            kernel[1](x, 1.0, x, 0, None, 0, 16)


def test_hip_counts_the_threads_of_a_grid_in_32_bits(gpu):
    gpu("rocm:gfx942")
    kernel, out = kernels.load(HERE / "format-1.zip", "programs"), torch.empty(1, dtype=torch.int32)
    kernel[2**24 - 1](out)
    with pytest.raises(ValueError, match="too large"):
        kernel[2**24](out)


@pytest.fixture
def cache_folder(functions, tmp_path, monkeypatch):
    """Compiles as the JIT does for aligned arguments, and returns the folder in Triton's cache."""
    import triton
    from triton.backends.compiler import GPUTarget

    from devstreams.backends.base.targets import triton_target

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))

    def compile_(fn, signature, constants, target, **options):
        hints = [["tt.divisibility", 16]]
        small = [["tt.pointer_range", 32]] if target.startswith("rocm") else []
        attributes = {
            (fn.arg_names.index(name),): hints + (small if type_.startswith("*") else [])
            for name, type_ in signature.items()
            if name not in constants
        }
        types = {**signature, **dict.fromkeys(constants, "constexpr")}
        source = triton.compiler.ASTSource(fn, types, constants, attributes)
        triton.compile(source, target=GPUTarget(*triton_target(target)), options=options)
        [folder] = (tmp_path / "cache").iterdir()
        return folder

    return compile_


@every_target
def test_a_cache_folder_gives_types_outputs_and_assumptions(gpu, functions, cache_folder, stored):
    constants = {"stride_ak": 1, "stride_bn": 1, "TILE": 128}
    folder = cache_folder(functions.matmul, archives.MATMUL, constants, stored, num_stages=1)
    backend, kernel = gpu(stored), kernels.load(folder)
    assert kernel.outputs == ("c",)
    assert kernel.signature == {k: v for k, v in archives.MATMUL.items() if k not in constants}
    a, c = torch.empty(64, dtype=torch.float16), torch.empty(64)
    [binary] = [*folder.glob("*.cubin"), *folder.glob("*.hsaco")]
    for _ in range(2):
        kernel[1](a, a, c, 16, 32, 48, 64, 80)
        expected = packed("PPPiiiii", a, a, c, 16, 32, 48, 64, 80)
        assert backend.parameters(binary.read_bytes()) == expected
    assert backend.last.sizes[3] == 4 * WARP_SIZES[stored]
    with pytest.raises(ValueError, match="k must be a multiple of 16"):
        kernel[1](a, a, c, 16, 32, 47, 64, 80)
    with pytest.raises(TypeError, match="b must be a tensor, not None"):
        kernel[1](a, None, c, 16, 32, 48, 64, 80)
    if stored.startswith("cuda"):
        assert 48 << 10 < backend.last.sizes[6] <= backend.last.shared_limit
    else:
        with pytest.raises(ValueError, match="storage of b must have at most 2147483647 bytes"):
            kernel[1](a, torch.empty(2**30, dtype=torch.float16), c, 16, 32, 48, 64, 80)


def test_outputs_are_traced_through_loops_branches_and_atomics(gpu, functions, cache_folder):
    signature = dict.fromkeys(["x", "walked", "left", "right", "count", "index"], "*i32")
    folder = cache_folder(functions.roundabout, {**signature, "n": "i32"}, {}, "cuda:90")
    gpu("cuda:90")
    assert kernels.load(folder).outputs == ("walked", "left", "right", "count")


def test_a_cache_folder_that_needs_more_than_a_plain_launch_is_refused(
    gpu, functions, cache_folder
):
    signature = archives.SIGNATURES["split"]
    folder = cache_folder(functions.split, signature, {"BLOCK": 256}, "cuda:90", num_ctas=2)
    gpu("cuda:90")
    with pytest.raises(kernels.ArchiveError, match="clusters"):
        kernels.load(folder)
    gpu("rocm:gfx942")
    with pytest.raises(kernels.ArchiveError, match=r"no binary for rocm:gfx942; it has cuda:90"):
        kernels.load(folder)


@pytest.mark.parametrize("stored", ["rocm:gfx942", "rocm:gfx1100"])
def test_a_bare_hsaco_in_a_model_gives_its_own_wavefront_size(gpu, tmp_path, stored):
    members = archives.read_zip(HERE / "format-1.zip")
    variants = archives.description_of(members, "affine")["variants"]
    file = [each["file"] for each in variants if each["target"] == stored][-1]
    model = archives.model(archives.node(archives.VALUES, 4))
    binary = members[f"kernels/data/triton/affine/{file}"]
    model[f"model/data/triton/{archives.NAME}/{archives.NAME}.hsaco"] = binary
    backend, x = gpu(stored), torch.empty(304)
    kernel = kernels.load(archives.write_zip(tmp_path / "m.pt2", model))
    kernel(x, x)
    assert list(backend.last.sizes) == [2, 1, 1, 4 * WARP_SIZES[stored], 1, 1, 0]
    with pytest.raises(ValueError, match="address of x must be a multiple of 16"):
        kernel(x[1:], x)
    with pytest.raises(ValueError, match="storage of x must have at most 2147483647 bytes"):
        kernel(torch.empty(2**29), x)
