"""Our archives: as users store them, and damaged."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
import zipfile

import archives
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from devstreams import kernels

pytestmark = pytest.mark.usefixtures("gcc")
FOLDER = "kernels/data/triton/split"


def assert_splits(path, **options):
    x = torch.arange(300.0)
    high, low = kernels.load(path, device="cpu", **options)[2](x * 0, x, x * 0, 300)
    assert torch.equal(high, x + 1)
    assert torch.equal(low, x - 1)


@pytest.fixture
def members(gcc):
    return archives.c_members("split")


@pytest.fixture
def refused(tmp_path, monkeypatch):
    """Asserts that loading fails with `message`, names the file and leaves nothing behind."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()

    def refused(content, message, **options):
        path = tmp_path / "bad.zip"
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            archives.write_zip(path, content)
        monkeypatch.setattr(tempfile, "tempdir", str(scratch))
        monkeypatch.chdir(scratch)
        before = set(tmp_path.rglob("*"))
        with pytest.raises(kernels.ArchiveError, match=message) as error:
            kernels.load(path, device="cpu", **options)
        assert str(path) in str(error.value)
        assert set(tmp_path.rglob("*")) == before

    return refused


def test_loading_imports_no_triton_and_needs_no_compiler(members, tmp_path):
    path = archives.write_zip(tmp_path / "k.zip", members)
    program = f"""
import sys, torch
sys.modules["triton"] = None
from devstreams import kernels
x = torch.ones(3)
print(kernels.load({str(path)!r}, device="cpu")[1](x * 0, x, x * 0, 3)[0].tolist())
"""
    program = f"import os; os.environ['PATH'] = ''\n{program}"
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"[2.0, 2.0, 2.0]"


def test_one_of_several_kernels_is_chosen_by_name(members, tmp_path, refused):
    members |= archives.c_members("affine")
    assert_splits(archives.write_zip(tmp_path / "k.zip", members), name="split")
    refused(members, "several kernels.*split, affine")
    refused(members, "no kernel 'splat'; it has split, affine", name="splat")
    refused({f"data/triton/k{i}/devstreams.json": "" for i in range(99)}, "k29, and 69 more$")


def test_namesakes_are_chosen_by_their_folder(members, tmp_path, refused):
    members |= {f"old/{name}": data for name, data in archives.c_members("split", [1]).items()}
    refused(members, f"several kernels.*{FOLDER} .split., old/{FOLDER} .split.")
    path = archives.write_zip(tmp_path / "k.zip", members)
    assert kernels.load(path, f"old/{FOLDER}", "cpu").grid == (1, 1, 1)


def test_a_target_has_up_to_512_variants(members, tmp_path, refused):
    variants = archives.description_of(members, "split")["variants"]
    variants *= 512
    assert_splits(archives.write_zip(tmp_path / "k.zip", members))
    variants.append(variants[0])
    refused(members, "cpu has 513 variants; the limit is 512")


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.removeprefix("kernels/"),
        lambda name: f"Kernels (copy) é/{name}",
        lambda name: f"./{name}",
        lambda name: name.replace("/", "\\"),
    ],
    ids=["no top folder", "another top folder", "dot", "backslashes"],
)
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_an_archive_zipped_again_loads(members, tmp_path, rename, method):
    members = {rename(name): members[name] for name in reversed(members)}
    members |= {f"{FOLDER}/": "", f"__MACOSX/{FOLDER}/._devstreams.json": "\0", ".DS_Store": "\0"}
    assert_splits(archives.write_zip(tmp_path / "k.zip", members, method))


def test_an_unzipped_archive_loads_and_so_does_zips_copy_of_it(members, tmp_path):
    shutil.unpack_archive(archives.write_zip(tmp_path / "k.zip", members), tmp_path / "open")
    assert_splits(tmp_path / "open")
    if shutil.which("zip") is None:
        pytest.skip("needs the zip program")
    subprocess.run(["zip", "-qr", "-fz", "again.zip", "open"], cwd=tmp_path, check=True)
    assert_splits(tmp_path / "again.zip")


def test_unknown_keys_are_ignored(members, tmp_path):
    description = archives.description_of(members, "split")
    description["note"] = description["variants"][0]["note"] = {"from": "a later release"}
    assert_splits(archives.write_zip(tmp_path / "k.zip", members))


def test_other_files_are_ignored(members, tmp_path):
    members |= {"models/config.json": {"layers": 2}, "notes.ttir": ""}
    assert_splits(archives.write_zip(tmp_path / "k.zip", members))


def test_a_kernel_is_not_a_sequence(members, tmp_path):
    with pytest.raises(TypeError, match="not iterable"):
        iter(kernels.load(archives.write_zip(tmp_path / "k.zip", members), device="cpu"))


def test_a_newer_format_asks_for_an_upgrade(members, refused):
    members[f"{FOLDER}/devstreams.json"] = {"format_version": 2, "variants": "changed"}
    refused(members, "format version 2, but this release reads versions up to 1: upgrade")


def test_with_no_match_the_error_lists_the_targets(members, refused):
    [variant] = archives.description_of(members, "split")["variants"]
    variants = [{**variant, "target": each} for each in ("cuda:90", "cuda:90", "rocm:gfx942")]
    archives.description_of(members, "split")["variants"] = variants
    refused(members, "no binary for cpu.*; it has cuda:90, rocm:gfx942$")


def test_an_alignment_that_no_variant_allows_is_refused(tmp_path):
    members = archives.c_members("split", multiple_of={"x": 16, "n": 16})
    kernel = kernels.load(archives.write_zip(tmp_path / "k.zip", members), device="cpu")
    x, out = torch.ones(64), torch.zeros(64)
    with pytest.raises(ValueError, match="address of x must be a multiple of 16"):
        kernel[1](out, x[1:], out, 32)
    with pytest.raises(ValueError, match="n must be a multiple of 16, not 33"):
        kernel[1](out, x, out, 33)
    assert not out.any()
    assert kernel[1](x * 0, x[4:], out, 32)[0].sum() == 64


def test_a_missing_file_is_reported_as_such(tmp_path):
    with pytest.raises(FileNotFoundError):
        kernels.load(tmp_path / "absent.zip", device="cpu")


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.999])
def test_a_truncated_archive_is_refused(members, tmp_path, refused, kept):
    whole = archives.write_zip(tmp_path / "k.zip", members).read_bytes()
    refused(whole[: int(len(whole) * kept)], "truncated or not a zip")


@pytest.mark.parametrize("file", ["split.so", "split.launcher.so"])
def test_a_truncated_missing_or_foreign_binary_is_refused(members, refused, file):
    whole = members.pop(f"{FOLDER}/{file}")
    refused(members, f"{file} is missing")
    for size in (20, 500, len(whole) - 1):
        refused({**members, f"{FOLDER}/{file}": whole[:size]}, "truncated")
    refused({**members, f"{FOLDER}/{file}": b"version 1\noid sha256:0\n"}, "not a 64-bit ELF")


def test_a_missing_symbol_is_refused(refused):
    refused(archives.c_members("split", entry="splat"), "splat")


@pytest.mark.parametrize("name", ["../x", "kernels/../../x", "/x", "..\\x", "C:\\x"])
def test_a_member_that_leaves_the_folder_is_refused(members, refused, name):
    refused({**members, name: "x"}, "leaves")


@pytest.mark.parametrize("file", ["../affine/affine.so", "/x.so", ".."])
def test_a_description_that_leaves_the_folder_is_refused(refused, file):
    refused(archives.c_members("split", file=file), "leaves")


def test_a_member_past_the_limit_is_refused_unread(members, tmp_path, refused):
    with zipfile.ZipFile(archives.write_zip(tmp_path / "k.zip", members), "a") as archive:
        archive.writestr(f"{FOLDER}/huge.so", "")
        archive.getinfo(f"{FOLDER}/huge.so").file_size = 2**28 + 1
    refused((tmp_path / "k.zip").read_bytes(), "huge.so has 268435457 bytes; the limit is 256 MiB")


def test_a_member_longer_than_it_declares_is_refused(members, tmp_path, refused):
    binary = members.pop(f"{FOLDER}/split.so")
    with zipfile.ZipFile(archives.write_zip(tmp_path / "k.zip", members), "a") as archive:
        archive.writestr(f"{FOLDER}/split.so", binary + bytes(1 << 20), zipfile.ZIP_DEFLATED)
        archive.getinfo(f"{FOLDER}/split.so").file_size = len(binary)
    refused((tmp_path / "k.zip").read_bytes(), "split.so cannot be read")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"num_ctas": 2}, "clusters"),
        ({"launch_cooperative_grid": True}, "cooperative"),
        ({"global_scratch_size": 128}, "scratch"),
        ({"profile_scratch_size": 64}, "scratch"),
    ],
)
def test_a_feature_that_cannot_be_launched_is_refused_at_load(refused, metadata, message):
    refused(archives.c_members("split", metadata=metadata), message)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("format_version", "1", "'format_version' .* must be int"),
        ("parameters", None, "lacks 'parameters'"),
        ("parameters", [{"name": "x", "type": "tensordesc<fp16[8]>"}], "cannot be launched"),
        ("outputs", ["n"], "output 'n' is not among the pointers"),
        ("required", ["z"], "required 'z' is not among the pointers"),
        ("grid", [-1], "negative"),
        ("grid", [2**40], "grid"),
        ("variants", [3], r"variants\[0\] .* must be a JSON object"),
    ],
)
def test_a_bad_description_names_the_field(members, refused, key, value, message):
    archives.description_of(members, "split")[key] = value
    refused(members, message)


def test_a_file_with_no_kernel_is_refused(members, refused):
    refused({"readme.txt": "hello"}, "holds no kernel")
    refused({**members, f"{FOLDER}/devstreams.json": "{"}, "not valid JSON")


def test_any_damaged_byte_is_refused_or_harmless(members, tmp_path):
    whole = archives.write_zip(tmp_path / "k.zip", members).read_bytes()

    @settings(max_examples=300, deadline=None, derandomize=True)
    @given(st.integers(-400, len(whole) - 1), st.integers(1, 255))
    def check(position, mask):
        damaged = bytearray(whole)
        damaged[position] ^= mask
        (tmp_path / "damaged.zip").write_bytes(damaged)
        with contextlib.suppress(kernels.ArchiveError):
            assert_splits(tmp_path / "damaged.zip")

    check()


@pytest.mark.parametrize("bomb", ["bzip2", "lzma", "description"])
def test_a_small_archive_cannot_take_much_memory(members, tmp_path, run_python, bomb):
    name = next(name for name in members if name.endswith(".json") == (bomb == "description"))
    size = len(members.pop(name))
    with zipfile.ZipFile(archives.write_zip(tmp_path / "k.zip", members), "a") as archive:
        if bomb == "description":
            archive.writestr(name, b"[" + b"{}," * 20_000_000 + b"{}]", zipfile.ZIP_DEFLATED)
        else:
            archive.writestr(name, bytes(96 << 20), getattr(zipfile, f"ZIP_{bomb.upper()}"))
            archive.getinfo(name).file_size = size
    program = """
        import tracemalloc
        from devstreams import kernels
        load = kernels.load
        tracemalloc.start()
        try:
            load("k.zip", device="cpu")
        except kernels.ArchiveError:
            print(tracemalloc.get_traced_memory()[1])
    """
    assert int(run_python(program)) < 80 << 20
