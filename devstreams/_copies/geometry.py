"""What shapes, strides, dtypes and devices say of a copy. It is worked out once for each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from devstreams._copies.layout import Axis, Layout, merged, span
from devstreams._copies.planner import Content
from devstreams._core.arguments import describe
from devstreams._core.strides import repeats
from devstreams.backends.base.copies import D2D, D2H, H2D, H2H

if TYPE_CHECKING:
    from devstreams._copies.routes import Route

_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_MOST_KNOWN = 4096
_EMPTY = Layout(0)


@dataclass(slots=True, eq=False)
class Geometry:
    layout: Layout
    kind: int
    content: Content
    #: Whose stream does the copy, unless the caller gives one.
    device_type: str
    device_index: int
    #: The bytes from each side's first to its last.
    dst_span: int
    src_span: int
    #: Whether the two sides could overlap.
    one_device: bool
    is_complex: bool
    #: The sizes of the tensors' elements.
    dst_size: int
    src_size: int
    #: Whether the tensors only say where the layout starts.
    anchors: bool = False
    #: Whether it is one run of plain bytes with a device on a side, which needs no planning.
    flat: bool = False
    #: It has a bit set wherever an offset has that will be added to either address.
    offsets: int = 0
    #: The routes made so far, by the facts that vary from call to call.
    routes: dict[tuple[object, ...], Route] = field(default_factory=dict)
    #: Those that `shortcut` can take, by backend, reachability and alignment.
    shortcuts: dict[tuple[object, ...], Route] = field(default_factory=dict)

    def allows_shortcut(self, content: Content) -> bool:
        plain = content is Content.BYTES and not self.is_complex
        return plain and self.kind != H2H and self.layout.width > 0


G = TypeVar("G", bound=Geometry)
_known: dict[tuple[object, ...], Any] = {}


def direction(dst: torch.device, src: torch.device) -> tuple[int, str, int]:
    """The kind of a copy, and the type and index of the device that does it."""
    for name, device in (("dst", dst), ("src", src)):
        if device.type == "meta":
            raise ValueError(f"{name} is a meta tensor, which has no memory")
    if dst.type == "cpu":
        return (H2H, "cpu", -1) if src.type == "cpu" else (D2H, src.type, src.index)
    if src.type not in ("cpu", dst.type):
        raise ValueError(f"dst is on {dst} and src is on {src}, which is of another backend")
    return H2D if src.type == "cpu" else D2D, dst.type, dst.index


def _broadcast(shape: tuple[int, ...], strides: tuple[int, ...], to: tuple[int, ...]) -> list[int]:
    added = len(to) - len(shape)
    if added < 0 or any(mine not in (1, its) for mine, its in zip(shape, to[added:], strict=True)):
        raise ValueError(f"src has shape {tuple(shape)}, which does not fit dst's {tuple(to)}")
    kept = (0 if length == 1 else stride for length, stride in zip(shape, strides, strict=True))
    return [*[0] * added, *kept]


def _unsized(
    dst_dtype: torch.dtype,
    dst_device: torch.device,
    src_dtype: torch.dtype,
    src_device: torch.device,
) -> Geometry:
    """All but the layout and the spans."""
    kind, device_type, device_index = direction(dst_device, src_device)
    content = Content.BYTES if dst_dtype is src_dtype else Content.CONVERTED
    if kind == D2D and dst_device != src_device:
        content = Content.OPAQUE
    if dst_dtype in _QUANTIZED or src_dtype in _QUANTIZED:
        content = Content.TRACKED
    return Geometry(
        _EMPTY, kind, content, device_type, device_index, 0, 0,
        one_device=dst_device == src_device,
        is_complex=dst_dtype.is_complex or src_dtype.is_complex,
        dst_size=dst_dtype.itemsize, src_size=src_dtype.itemsize,
    )  # fmt: skip


def geometry(
    shape: tuple[int, ...],
    dst_strides: tuple[int, ...],
    dst_dtype: torch.dtype,
    dst_device: torch.device,
    src_shape: tuple[int, ...],
    src_strides: tuple[int, ...],
    src_dtype: torch.dtype,
    src_device: torch.device,
) -> Geometry:
    found = _unsized(dst_dtype, dst_device, src_dtype, src_device)
    upload = found.kind == H2D
    broadcast = _broadcast(src_shape, src_strides, shape)
    if 0 not in shape and repeats(shape, dst_strides):
        raise ValueError(
            f"dst overlaps itself, as an expanded tensor does: it has shape {tuple(shape)} and "
            f"strides {dst_strides}"
        )
    # Where the dtypes differ, the host's is the one that crosses the link.
    size = found.src_size if upload else found.dst_size
    axes = zip(shape, dst_strides, broadcast, strict=True)
    found.layout = merged(size, (Axis(n, d * size, s * size) for n, d, s in axes), by_src=upload)
    found.dst_span = span(shape, dst_strides) * found.dst_size
    found.src_span = span(shape, broadcast) * found.src_size
    return found


def content_for(dst: torch.Tensor, src: torch.Tensor, content: Content) -> Content:
    """A subclass must see the call, whatever its dtype."""
    return content if type(dst) in _ORDINARY and type(src) in _ORDINARY else Content.TRACKED


def of_views(dst: torch.Tensor, src: torch.Tensor) -> Geometry:
    """Contiguous tensors skip the arithmetic, since a server's lengths differ on every call."""
    shape, dtype = dst.shape, dst.dtype
    if shape == src.shape and dtype is src.dtype and dst.is_contiguous() and src.is_contiguous():
        found = _unsized(dtype, dst.device, dtype, src.device)
        found.dst_span = found.src_span = nbytes = shape.numel() * found.dst_size
        found.layout = Layout(nbytes)
    else:
        found = geometry(
            shape, dst.stride(), dtype, dst.device,
            src.shape, src.stride(), src.dtype, src.device,
        )  # fmt: skip
    found.content = content_for(dst, src, found.content)
    found.flat = not found.layout.axes and found.allows_shortcut(found.content)
    return found


def check_dense(dst: torch.Tensor, src: torch.Tensor) -> None:
    for name, tensor in (("dst", dst), ("src", src)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {describe(tensor)}") from None
        if tensor.layout is not torch.strided or tensor.is_nested:
            kind = "nested" if tensor.is_nested else tensor.layout
            raise ValueError(f"{name} must be a dense tensor, not a {kind} one") from None


def recall(make: Callable[..., G], dst: torch.Tensor, src: torch.Tensor, *details: int) -> G:
    """`make(dst, src, *details)`, or its result for two dense tensors of the same description."""
    try:
        key = (
            type(dst), dst.shape, dst.stride(), dst.dtype, dst.device,
            type(src), src.shape, src.stride(), src.dtype, src.device,
            make, details,
        )  # fmt: skip
    except (AttributeError, RuntimeError):
        check_dense(dst, src)
        raise
    found: G | None = _known.get(key)
    if found is None:
        check_dense(dst, src)
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        found = _known[key] = make(dst, src, *details)
    return found
