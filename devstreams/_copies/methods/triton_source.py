# mypy: ignore-errors
"""The copy kernels. Importing this module imports Triton."""

import triton
import triton.language as tl


@triton.jit
def _peel(row, to, source, length, dst_stride, src_stride):
    """Takes one axis off the row numbers, and adds its steps to the offsets."""
    if length > 1:
        outer = row // length.to(tl.uint32)
        step = (row - outer * length.to(tl.uint32)).to(tl.int64)
        to += step * dst_stride
        source += step * src_stride
        row = outer
    return row, to, source


@triton.jit
def _pace(paced, FENCE: tl.constexpr):
    """A `paced` thread lets one step's stores leave before it makes the next.

    Stores to the host otherwise pile up in the paths to memory, and slow other kernels by 40%.
    """
    if FENCE != "":  # noqa: SIM102 - Only this test is made at compile time.
        if paced != 0:
            tl.inline_asm_elementwise(FENCE, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def copy_words(
    dst,
    src,
    dst_table,
    src_table,
    total,
    indexed,
    paced,
    width,
    dst0,
    src0,
    length1,
    dst1,
    src1,
    length2,
    dst2,
    src2,
    length3,
    dst3,
    src3,
    ELEMENTS: tl.constexpr,
    STEP: tl.constexpr,
    FENCE: tl.constexpr,
):
    """Copies `total` words of `ELEMENTS` elements each. Widths and strides are in words.

    Words are numbered straight through the rows, so a step is as large for narrow rows as for
    wide ones. The numbers have 32 bits, which divide several times faster than 64.
    """
    for start in range(tl.program_id(0) * STEP, total, tl.num_programs(0) * STEP):
        inside = start + tl.arange(0, STEP) < total
        word = (start + tl.arange(0, STEP)).to(tl.uint32)
        row = word // width.to(tl.uint32)
        to = (word - row * width.to(tl.uint32)).to(tl.int64)
        source = to
        row, to, source = _peel(row, to, source, length3, dst3, src3)
        row, to, source = _peel(row, to, source, length2, dst2, src2)
        row, to, source = _peel(row, to, source, length1, dst1, src1)
        dst_row = row.to(tl.int32)
        src_row = dst_row
        if indexed != 0:
            src_row = tl.load(src_table + dst_row, inside)
            dst_row = tl.load(dst_table + dst_row, inside)
            inside = inside & (dst_row >= 0)  # An entry that is to be skipped.
        to += dst_row.to(tl.int64) * dst0
        source += src_row.to(tl.int64) * src0
        elements = tl.arange(0, ELEMENTS)[None, :]
        values = tl.load(src + source[:, None] * ELEMENTS + elements, inside[:, None])
        _pace(paced, FENCE)
        tl.store(dst + to[:, None] * ELEMENTS + elements, values, inside[:, None])


@triton.jit
def copy_ranges(words, octets, table, count, paced, STEP: tl.constexpr, FENCE: tl.constexpr):
    """`table` has `count` destinations, then as many sources, then as many sizes in bytes.

    `words` and `octets` are null pointers, from which those addresses are counted.
    """
    for entry in range(tl.program_id(0), count, tl.num_programs(0)):
        dst, src = tl.load(table + entry), tl.load(table + count + entry)
        nbytes = tl.load(table + 2 * count + entry).to(tl.int32)
        whole = tl.where((dst | src) % 16 == 0, nbytes // 16, 0)
        for start in range(0, whole, STEP):
            word = (start + tl.arange(0, STEP))[:, None]
            halves = tl.arange(0, 2)[None, :]
            values = tl.load(words + (src // 16 + word) * 2 + halves, word < whole)
            _pace(paced, FENCE)
            tl.store(words + (dst // 16 + word) * 2 + halves, values, word < whole)
        for start in range(whole * 16, nbytes, 4 * STEP):
            byte = start + tl.arange(0, 4 * STEP)
            tl.store(
                octets + dst + byte, tl.load(octets + src + byte, byte < nbytes), byte < nbytes
            )
