"""`memcpy_2d` and `memcpy_2d_async`: rows of bytes at two pitches, as the vendors spell it."""

from __future__ import annotations

import torch

from devstreams._copies import checks
from devstreams._copies.geometry import Geometry, check_dense, geometry, recall
from devstreams._copies.methods.views import as_words
from devstreams._copies.routes import may_overlap, route_for
from devstreams._copies.shortcut import shortcut
from devstreams._core import registry
from devstreams._core.arguments import byte_count, describe
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.stream import Stream, StreamLike
from devstreams._core.strides import Footprint
from devstreams._core.submit import queue
from devstreams._core.waiting import check_host_wait
from devstreams.backends.base.copies import H2H, KINDS


@eager
def memcpy_2d(
    dst: torch.Tensor,
    src: torch.Tensor,
    dpitch: int,
    spitch: int,
    width: int,
    height: int,
    kind: str | None = None,
) -> None:
    """`memcpy_2d_async` on the current stream, which returns when the bytes have arrived."""
    rows = _rows(dst, src, dpitch, spitch, width, height)
    stream = checks.stream_for(rows, dst, src, None)
    check_host_wait(stream, None, stream._capturing())
    accelerator = registry.default
    if rows.kind == H2H and accelerator not in (None, stream._backend):
        _check_kind(kind, H2H, on_host=False)
        assert accelerator is not None
        accelerator.current(-1).synchronize()  # Its work may be using pinned memory.
    _queue(rows, dst, src, kind, stream, ordered=False).synchronize()


@eager
def memcpy_2d_async(
    dst: torch.Tensor,
    src: torch.Tensor,
    dpitch: int,
    spitch: int,
    width: int,
    height: int,
    kind: str | None = None,
    stream: StreamLike | None = None,
) -> Event:
    """Queues a copy of `height` rows of `width` bytes, and returns the event that marks its end.

    The rows start at each tensor's first element, and must lie within its storage. `kind` is
    "h2d", "d2h", "d2d" or "h2h", and is checked if it is given.
    """
    rows = _rows(dst, src, dpitch, spitch, width, height)
    target = checks.stream_for(rows, dst, src, stream)
    return _queue(rows, dst, src, kind, target, ordered=stream is not None)


def _queue(
    rows: Geometry,
    dst: torch.Tensor,
    src: torch.Tensor,
    kind: object,
    target: Stream,
    *,
    ordered: bool,
) -> Event:
    engine = target._backend.copy_engine()
    if kind is not None:
        _check_kind(kind, rows.kind, on_host=engine.defer is not None)
    if (done := shortcut(rows, dst, src, target if ordered else None)) is not None:
        return done
    check_dense(dst, src)
    layout = rows.layout
    for name, tensor in (("dst", dst), ("src", src)):
        lazy = tensor.is_conj() or tensor.is_neg() or tensor.is_quantized
        if lazy or not (checks.has_own_memory(tensor) and checks.is_plain(engine, tensor)):
            raise ValueError(f"{name} does not hold plain bytes: use copy")
        if layout.width and not tensor.numel():
            raise ValueError(f"{name} is empty, so it has no first element to start from")
    if dst.requires_grad and torch.is_grad_enabled():
        raise ValueError("dst requires grad, and autograd cannot follow bytes: use torch.no_grad()")
    if dst.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("dst is an inference tensor: write it under torch.inference_mode()")
    route = route_for(rows, target._backend, dst, src, rows.content)
    if may_overlap(rows, route, dst, src):
        written = Footprint(dst.data_ptr(), layout.shape, layout.strides(of_src=False))
        if written.meets(Footprint(src.data_ptr(), layout.shape, layout.strides(of_src=True))):
            raise ValueError("the rows of dst and src overlap")

    def touched() -> tuple[tuple[torch.Tensor, ...], tuple[torch.Tensor, ...]]:
        views = as_words(layout, 1, dst, src) if layout.width else ()
        return views[1:], views[:1]

    return queue("memcpy_2d", route, route.run, target, dst, src, ordered, touched)


def _rows(
    dst: torch.Tensor, src: torch.Tensor, dpitch: int, spitch: int, width: int, height: int
) -> Geometry:
    dpitch, spitch = byte_count("dpitch", dpitch), byte_count("spitch", spitch)
    width, height = byte_count("width", width), byte_count("height", height)
    return recall(_of_rows, dst, src, dpitch, spitch, width, height)


def _of_rows(
    dst: torch.Tensor, src: torch.Tensor, dpitch: int, spitch: int, width: int, height: int
) -> Geometry:
    if dpitch < width or spitch < width:
        name, pitch = ("dpitch", dpitch) if dpitch < width else ("spitch", spitch)
        raise ValueError(f"{name} is {pitch}, but it must be at least the width, {width}")
    shape, byte = (height, width), torch.uint8
    rows = geometry(shape, (dpitch, 1), byte, dst.device, shape, (spitch, 1), byte, src.device)
    rows.anchors, rows.dst_size, rows.src_size = True, dst.itemsize, src.itemsize
    rows.is_complex = dst.is_complex() or src.is_complex()
    return rows


def _check_kind(kind: object, actual: int, *, on_host: bool) -> None:
    if kind is None:
        return
    if not isinstance(kind, str):
        raise TypeError(f"kind must be a string or None, not {describe(kind)}")
    if kind not in KINDS:
        raise ValueError(f"kind is {kind!r}, but it must be one of {', '.join(KINDS)}")
    # On the CPU backend the host is the device.
    if kind != KINDS[actual] and not on_host:
        raise ValueError(f"kind is {kind!r}, but the tensors make it {KINDS[actual]!r}")
