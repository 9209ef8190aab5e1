"""What an operator does to its arguments, from its schema and from what schemas leave out."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from devstreams._core import private
from devstreams._core.containers import tensors_in
from devstreams._core.observer import Indexed

_native = private.checker
_TORCHS = "aten.", "prim.", "profiler."

# These return a view, although their schemas say nothing of it.
_UNDECLARED_VIEWS = {
    "_unsafe_view",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "broadcast_tensors",
    "meshgrid",
    "unsafe_chunk",
    "unsafe_split",
    "unsafe_split_with_sizes",
}
# In inference mode these arrive whole. What they touch depends on the operators that they call.
_SEEN_IN_PARTS = {
    "_batch_norm_impl_index",
    "alpha_dropout",
    "batch_norm",
    "dropout",
    "dropout_",
    "feature_dropout",
    "instance_norm",
    "is_nonzero",
    "type_as",
}
# So do these, which wait to learn a size without being tagged so.
_UNDECLARED_WAITS = {"aten::nonzero_numpy", "aten::repeat_interleave.self_Tensor", "aten::where"}
# These update `running_mean` and `running_var`, unless `training` is false.
_UNDECLARED_STATISTICS = {
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
    "batch_norm_update_stats",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "native_batch_norm",
}
# Only the root of these is read or written, so all that is sure is that the tensor is touched.
_ROOTED_COLLECTIVES = {"broadcast_", "reduce_"}
_BY_DIMENSION = {"index_select", "index_copy_", "index_fill_", "index_add_", "index_reduce_"}
_BY_INDEX_LIST = {"index", "index_put_", "_index_put_impl_"}
_INTEGERS = torch.int64, torch.int32
# An index is copied until a verdict needs it. A larger one stands for the whole tensor.
_MAX_POSITIONS = 1 << 16


class Kind(enum.Enum):
    #: It touches no data: a view, or a question about a tensor.
    NOTHING = enum.auto()
    #: It is to be judged by the operators that it calls.
    PARTS = enum.auto()
    GUARD = enum.auto()
    WORK = enum.auto()


class Effects:
    def __init__(self, operator: Any) -> None:
        self.operator = operator  # Effects are found by its id, so it is kept alive.
        self.run = operator
        if not isinstance(operator, _native.OpOverload):
            self.kind = Kind.NOTHING  # Such as `cond`, which takes functions.
            return
        schema = _native.schema_of(operator)
        space, _, name = schema.name.partition("::")
        self.name = f"{space}.{name}"
        self.is_torchs = space == "aten"
        name = name if self.is_torchs else ""
        tags = operator.tags
        if self.is_torchs:
            self.run = _native.call_of(operator)  # The same call, without a Python frame.

        self._names = [argument.name for argument in schema.arguments]
        self._reads: list[int] = []
        self._writes: list[int] = []
        shape_only = name.endswith("_like") or name.lstrip("_").startswith("new_")
        for position, argument in enumerate(schema.arguments):
            if "Tensor" not in str(argument.type) or (shape_only and position == 0):
                continue
            writes = argument.alias_info is not None and argument.alias_info.is_write
            (self._writes if writes else self._reads).append(position)
        collective = self.name.removeprefix("c10d.") if space == "c10d" else ""
        if collective.endswith("_") and collective not in _ROOTED_COLLECTIVES and self._reads:
            self._writes.append(self._reads.pop(0))

        self._updates_statistics = name in _UNDECLARED_STATISTICS
        self._by_rows = name == "embedding"
        self._by_dimension = self._by_rows or name in _BY_DIMENSION
        self._by_list = name in _BY_INDEX_LIST
        self.copies = name in ("copy_", "_to_copy")
        #: Whether its results are new memory with nothing in it yet.
        self.leaves_empty = "empty" in name
        #: Whether its stream writes its results.
        self.fills = not self.leaves_empty and name != "lift_fresh"
        self._waits = (
            torch.Tag.data_dependent_output in tags
            or (torch.Tag.dynamic_output_shape in tags and self.is_torchs)
            or self.operator.name() in _UNDECLARED_WAITS
        )
        self.kind = self._classify(schema, name, tags)
        if name == "lift_fresh":  # `torch.tensor` has just made its argument, out of sight.
            self.kind, self._reads = Kind.WORK, []

    def _classify(self, schema: Any, name: str, tags: Sequence[torch.Tag]) -> Kind:
        if name == "record_stream":
            return Kind.GUARD
        aliases = [result.alias_info for result in schema.returns if result.alias_info is not None]
        is_view = name in _UNDECLARED_VIEWS or any(not alias.is_write for alias in aliases)
        if is_view or name in _SEEN_IN_PARTS:
            # `contiguous`, `reshape` and `to` are declared as views, and may copy.
            composite = self.is_torchs and _native.has_kernel(
                self.operator.name(), _native.composite_key
            )
            return Kind.PARTS if composite else Kind.NOTHING
        makes_tensors = any("Tensor" in str(result.type) for result in schema.returns)
        is_question = not (makes_tensors or self._writes or self._waits)
        if torch.Tag.inplace_view in tags or (is_question and self.name.startswith(_TORCHS)):
            return Kind.NOTHING
        return Kind.WORK

    def argument(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if name not in self._names:
            return None
        position = self._names.index(name)
        return args[position] if position < len(args) else kwargs.get(name)

    def operands(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], list[Any]]:
        """The tensors and entries that a call reads, and those that it writes."""
        reads = self._gather(self._reads, args, kwargs)
        writes = self._gather(self._writes, args, kwargs) if self._writes else []
        if self._updates_statistics and self.argument("training", args, kwargs) is not False:
            for name in ("running_mean", "running_var"):
                writes += tensors_in(self.argument(name, args, kwargs))
        if (self._by_dimension or self._by_list) and (indexed_part := self._indexed(args)):
            (writes if writes and writes[0] is args[0] else reads)[0] = indexed_part
        return reads, writes

    def waits(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether the host waits for the stream, because it needs a value."""
        if self._by_list:
            return any(index.dtype not in _INTEGERS for index in tensors_in(args[1]))
        # Given the size of its result, `repeat_interleave` has nothing to ask.
        return self._waits and self.argument("output_size", args, kwargs) is None

    def _gather(
        self, positions: list[int], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Any]:
        found: list[Any] = []
        for position in positions:
            value = args[position] if position < len(args) else kwargs.get(self._names[position])
            if type(value) is torch.Tensor:
                found.append(value)
            elif value is not None:
                found += tensors_in(value)
        return found

    def _indexed(self, args: Sequence[Any]) -> Indexed | None:
        if self._by_rows:
            indexed = [(0, args[1])]
        elif self._by_dimension:
            indexed = [(args[1], args[2])]
        else:
            indexed = [(dim, index) for dim, index in enumerate(args[1]) if index is not None]
        if len(indexed) != 1:
            return None
        tensor, (dim, index) = args[0], indexed[0]
        usable = type(index) is torch.Tensor and index.dtype in _INTEGERS
        if not usable or index.numel() > _MAX_POSITIONS or not -tensor.dim() <= dim < tensor.dim():
            return None
        return Indexed(tensor, dim, index)
