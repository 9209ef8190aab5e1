"""`memcpy_2d` and `memcpy_2d_async`: rows of bytes at two pitches, as the vendors spell it."""

from __future__ import annotations

import torch

from devstreams._copies import checks
from devstreams._copies.geometry import Geometry, of_layout
from devstreams._copies.methods.views import as_words
from devstreams._copies.routes import queue, recall, route_for
from devstreams._core import registry
from devstreams._core.arguments import byte_count, describe
from devstreams._core.containers import has_own_memory
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.stream import Stream, StreamLike
from devstreams._core.strides import Axis, Footprint, Layout
from devstreams._core.waiting import check_host_wait
from devstreams.backends.base import H2H

_KINDS = ("h2h", "h2d", "d2h", "d2d")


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
    """Copies `height` rows of `width` bytes, and returns when they have arrived.

    It is `memcpy_2d_async` on the current stream and a wait, so it cannot be captured in a graph.
    """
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

    The rows start at each tensor's first element, are `dpitch` and `spitch` bytes apart, and must
    lie within its storage. `kind` is "h2d", "d2h", "d2d" or "h2h", and is checked if it is given.
    Order and lifetimes are those of `copy`.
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
    backend, layout = target._backend, rows.layout
    _check_kind(kind, rows.kind, on_host=backend.is_host)
    for name, tensor in (("dst", dst), ("src", src)):
        lazy = tensor.is_conj() or tensor.is_neg() or tensor.is_quantized
        if lazy or not has_own_memory(tensor) or checks.is_tiled(backend, tensor):
            checks.check_dense(dst, src)
            raise ValueError(f"{name} does not hold plain bytes: use copy")
        if layout.width and not tensor.numel():
            raise ValueError(f"{name} is empty, so it has no first element to start from")
    if dst.requires_grad and torch.is_grad_enabled():
        raise ValueError("dst requires grad, and autograd cannot follow bytes: use torch.no_grad()")
    if dst.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("dst is an inference tensor: write it under torch.inference_mode()")
    route = route_for(rows, backend, dst, src, rows.content)
    if checks.spans_meet(rows, dst, src):
        written, read = (
            Footprint.of_view(side.data_ptr(), layout.shape, layout.strides(of_src=of_src))
            for side, of_src in ((dst, False), (src, True))
        )
        if written.meets(read):
            raise ValueError("the rows of dst and src overlap")

    def touched() -> tuple[tuple[torch.Tensor, ...], tuple[torch.Tensor, ...]]:
        views = as_words(layout, 1, dst, src) if layout.width else ()
        return views[1:], views[:1]

    return queue("memcpy_2d", route, target, dst, src, ordered, touched=touched)


def _rows(
    dst: torch.Tensor, src: torch.Tensor, dpitch: int, spitch: int, width: int, height: int
) -> Geometry:
    dpitch, spitch = byte_count("dpitch", dpitch), byte_count("spitch", spitch)
    width, height = byte_count("width", width), byte_count("height", height)
    if dpitch < width or spitch < width:
        name, pitch = ("dpitch", dpitch) if dpitch < width else ("spitch", spitch)
        raise ValueError(f"{name} is {pitch}, but it must be at least the width, {width}")
    return recall(of_layout, dst, src, Layout(width, (Axis(height, dpitch, spitch),)))


def _check_kind(kind: object, actual: int, *, on_host: bool) -> None:
    if kind is None:
        return
    if not isinstance(kind, str):
        raise TypeError(f"kind must be a string or None, not {describe(kind)}")
    if kind not in _KINDS:
        raise ValueError(f"kind is {kind!r}, but it must be one of {', '.join(_KINDS)}")
    # On the CPU backend the host is the device.
    if kind != _KINDS[actual] and not on_host:
        raise ValueError(f"kind is {kind!r}, but the tensors make it {_KINDS[actual]!r}")
