"""What shapes, strides, dtypes and devices say of a copy."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from devstreams._copies.planner import Content
from devstreams._core.containers import PLAIN
from devstreams._core.strides import Axis, Layout, merged, overlaps_itself, span
from devstreams.backends.base import D2D, D2H, H2D, H2H

_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
_USUAL_FUNCTIONS = (
    vars(torch.Tensor)["__torch_function__"].__func__,
    torch.nn.Parameter.__torch_function__,
)
# Torch's operators take these. Most of the others, such as `uint4`, it can only view.
_COMPUTABLE = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_COMPUTABLE |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_COMPUTABLE |= {torch.complex64, torch.complex128}


class Side(NamedTuple):
    """All that a geometry depends on, of one tensor."""

    strides: tuple[int, ...]
    kind: type
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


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
    #: Whether, for a copy of bytes, the tensors only say where the layout starts.
    anchors: bool = False
    #: It has a bit set wherever an offset has that will be added to either address.
    offsets: int = 0
    #: The routes made so far, by the facts that vary from call to call.
    routes: dict[tuple[object, ...], Any] = field(default_factory=dict)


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


def _is_ordinary(kind: Any) -> bool:
    """False for a subclass that could make something else of `copy_`."""
    function = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    return kind in PLAIN or (
        function in _USUAL_FUNCTIONS
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and kind.copy_ is torch.Tensor.copy_
    )


def of_views(dst: Side, src: Side) -> Geometry:
    """For `dst.copy_(src)`."""
    kind, device_type, device_index = direction(dst.device, src.device)
    content = Content.BYTES if dst.dtype is src.dtype else Content.CONVERTED
    if kind == D2D and dst.device != src.device:
        content = Content.OPAQUE
    if (
        not (_is_ordinary(dst.kind) and _is_ordinary(src.kind))
        or dst.dtype in _QUANTIZED
        or src.dtype in _QUANTIZED
    ):
        content = Content.TRACKED
    broadcast = _broadcast(src.shape, src.strides, dst.shape)
    check_writable(dst)
    # Where the dtypes differ, the host's is the one that crosses the link.
    size = (src if kind == H2D else dst).dtype.itemsize
    steps = zip(dst.shape, dst.strides, broadcast, strict=True)
    return Geometry(
        merged(size, [Axis(n, d * size, s * size) for n, d, s in steps], by_src=kind == H2D),
        kind,
        content,
        device_type,
        device_index,
        dst_span=span(dst.shape, dst.strides) * dst.dtype.itemsize,
        src_span=span(dst.shape, broadcast) * src.dtype.itemsize,
        one_device=dst.device == src.device,
        is_complex=dst.dtype.is_complex or src.dtype.is_complex,
        dst_size=dst.dtype.itemsize,
        src_size=src.dtype.itemsize,
        anchors=dst.dtype not in _COMPUTABLE,
    )


def of_layout(dst: Side, src: Side, layout: Layout) -> Geometry:
    """For the bytes of `layout`, from each tensor's first element."""
    bytewise = (
        Side(layout.strides(of_src=of_src), torch.Tensor, layout.shape, torch.uint8, side.device)
        for side, of_src in ((dst, False), (src, True))
    )
    found = of_views(*bytewise)
    found.anchors, found.dst_size, found.src_size = True, dst.dtype.itemsize, src.dtype.itemsize
    return found


def check_writable(dst: Side) -> None:
    if overlaps_itself(dst.shape, dst.strides):
        raise ValueError(
            f"dst overlaps itself, as an expanded tensor does: it has shape {tuple(dst.shape)} and "
            f"strides {dst.strides}"
        )
