"""Torch's private names, all in one place. Any release of torch may move one.

Each is looked up here. One that is missing is replaced by a public call, or costs one feature,
whose error then names it. A vendor's private names are in its backend, and use the same lookups.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import torch

from devstreams._core.errors import DevStreamsError

#: The names that were not found, each with what follows. `python -m devstreams info` prints them.
missing: dict[str, str] = {}

_ABSENT: Any = object()


def _look_up(path: str) -> Any:
    """`"module:a.b"` is an object. `"module:a->b"` is a function that reads `b` of any such `a`."""
    owner, arrow, attribute = path.partition("->")
    try:
        found = pkgutil.resolve_name(f"{owner}.{attribute}" if arrow else path)
    except (ImportError, AttributeError):
        return _ABSENT
    return operator.attrgetter(attribute) if arrow else found


def private_or(path: str, fallback: Any, loss: str = "a slower public call stands in") -> Any:
    """The private object at `path`, such as `"torch._C:_has_storage"`, or else `fallback`."""
    found = _look_up(path)
    if found is _ABSENT:
        missing[path] = loss
        return fallback
    return found


class PrivateNames:
    """The private objects that one feature cannot do without, as attributes.

    Each keyword gives an attribute's path. Reading one that is missing raises `DevStreamsError`.
    """

    def __init__(self, feature: str, /, **paths: str) -> None:
        self._feature = feature
        self._absent: dict[str, str] = {}
        for name, path in paths.items():
            found = private_or(path, _ABSENT, f"{feature} cannot be used")
            if found is _ABSENT:
                self._absent[name] = path
            else:
                setattr(self, name, found)

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_absent", ()):
            self.require()
        raise AttributeError(name)

    @property
    def complete(self) -> bool:
        """Whether all of them were found."""
        return not self._absent

    def require(self) -> None:
        """Raises unless all of them were found."""
        if self._absent:
            paths = ", ".join(self._absent.values())
            raise DevStreamsError(
                f"{self._feature} cannot be used: torch {torch.__version__} has no {paths}"
            )


# Compilation

_frames = "torch._C._dynamo.eval_frame"
_set_strategy = private_or(f"{_frames}:set_code_exec_strategy", None)
_Strategy = private_or(f"{_frames}:_FrameExecStrategy", None)
_SKIP = private_or(f"{_frames}:_FrameAction.SKIP", None)
#: True while `torch.compile` traces on this thread.
tracing_context: Callable[[], object] = private_or(
    "torch._guards:TracingContext.try_get", torch.compiler.is_compiling
)


def skip_frames(function: Callable[..., Any]) -> bool:
    """Has `torch.compile` leave calls of `function` uncompiled, and says whether that worked."""
    if _set_strategy is None or _Strategy is None or _SKIP is None:
        return False
    _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
    return True


def forbid_inlining(function: Any) -> None:
    function._torchdynamo_disable = True


def break_graph(kind: str, context: str, explanation: str, hint: str) -> None:
    """Looked up late: dynamo takes seconds to import, and is loaded whenever this is called."""
    loss = "compiling a function that touches a stream or an event is an error"
    if (unimplemented := private_or("torch._dynamo.exc:unimplemented", None, loss)) is None:
        raise DevStreamsError(f"{explanation} {hint}")
    unimplemented(gb_type=kind, context=context, explanation=explanation, hints=[hint])


def runs_while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the seconds that importing dynamo takes."""
    function._dynamo_marked_constant = True
    return function


def wrap_backend(wrap: Callable[[Any], Any]) -> None:
    """Replaces the backend that will compile the one graph that this thread is tracing."""
    loss = "a branch that runs compiled code does not overlap"
    tracer = private_or(
        "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx", None, loss
    )
    with contextlib.suppress(AttributeError, TypeError):
        tracer().output.compiler_fn = wrap(tracer().output.compiler_fn)


def compiled_calls() -> int | None:
    """A number that each call of a compiled function changes, or None if that cannot be told."""
    if "torch._dynamo.mutation_guard" not in sys.modules:
        return 0
    try:
        return int(sys.modules["torch._dynamo.mutation_guard"].GenerationTracker.generation)
    except AttributeError:
        return None


def graph_manager(trees: Any, index: int) -> Any:
    """What replays this thread's graphs on a device, or None. True if that cannot be told."""
    try:
        return trees.get_manager(index, create_if_none_exists=False)
    except (AssertionError, RuntimeError):  # Only the importing thread and autograd's have one.
        return None
    except (AttributeError, TypeError):
        return True


def replayed_addresses(manager: Any) -> set[int] | None:
    """Where the live results of its replays are, or None if that cannot be told."""
    try:
        node = manager.current_node
        return {each.data_ptr() for each in node.path_live_weakrefs()} if node else set()
    except AttributeError:
        return None


# Tensors and autograd

increment_version: Callable[[Any], None] = private_or(
    "torch._C:_increment_version", torch.autograd.graph.increment_version
)
inference_mode = private_or("torch._C:_InferenceMode", torch.inference_mode)
_UNDER_TRANSFORMS = "our calls may fail under torch.func's transforms"
in_transform: Callable[[], bool] = private_or(
    "torch._C:_are_functorch_transforms_active", bool, _UNDER_TRANSFORMS
)
is_functional: Callable[[torch.Tensor], bool] = private_or(
    "torch:_is_functional_tensor", lambda tensor: False, "torch may warn under functionalize"
)
no_transforms = private_or("torch._C:_DisableFuncTorch", contextlib.nullcontext, _UNDER_TRANSFORMS)
_NO_SUBCLASSES = "torch._C:DisableTorchFunctionSubclass"
no_subclasses = private_or(_NO_SUBCLASSES, contextlib.nullcontext)
no_dispatch = private_or(
    "torch._C:_DisableTorchDispatch",
    contextlib.nullcontext,
    "check_races takes a question about a tensor's format for a read",
)
_dual_level = private_or(
    "torch.autograd:forward_ad->_current_level",
    lambda module: -1,
    "copies and boxed operators do not notice forward-mode differentiation",
)
#: Negative outside forward-mode differentiation.
dual_level: Callable[[], int] = functools.partial(_dual_level, torch.autograd.forward_ad)


negated_views = PrivateNames("copying into a lazily negated view", of="torch:_neg_view")
sparse_parts = PrivateNames(
    "guarding a sparse COO tensor", indices="torch:Tensor._indices", values="torch:Tensor._values"
)
#: For each class that is registered with torch's pytree, how to take it apart and rebuild it.
pytree_nodes: Any = private_or(
    "torch.utils._pytree:SUPPORTED_NODES", {}, "classes registered with pytree are not containers"
)

# The profiler

_is_profiling = private_or(
    "torch.autograd:profiler->_is_profiler_enabled",
    lambda module: False,
    "torch.profiler has no rows for our calls",
)
is_profiling: Callable[[], bool] = functools.partial(_is_profiling, torch.autograd.profiler)
ProfilerRow = private_or("torch._C._profiler:_RecordFunctionFast", torch.profiler.record_function)

# Whole features

branches = PrivateNames(
    "overlap in fork",
    next_node_number="torch._C._autograd:_get_sequence_nr",
    number_method_of="torch._C:_FunctionBase->_sequence_nr",
    saved_tensor_hooks="torch._C._autograd:_top_saved_tensors_default_hooks",
    use_count_method_of="torch:Tensor->_use_count",
    mode_count="torch._C:_len_torch_function_stack",
    push_mode="torch._C:_push_on_torch_function_stack",
    pop_mode="torch._C:_pop_torch_function_stack",
    no_functions="torch._C:DisableTorchFunction",
    no_subclasses=_NO_SUBCLASSES,
)
_an_operator = "torch:ops.aten.alias.default"
checker = PrivateNames(
    "check_races",
    DispatchMode="torch.utils._python_dispatch:TorchDispatchMode",
    OpOverload="torch._ops:OpOverload",
    composite_key="torch._C:DispatchKey.CompositeImplicitAutograd",
    has_kernel="torch._C:_dispatch_has_kernel_for_dispatch_key",
    push_mode="torch._C:_push_on_torch_dispatch_stack",
    pop_mode="torch._C:_pop_torch_dispatch_stack",
    mode_count="torch._C:_len_torch_dispatch_stack",
    mode_at="torch._C:_get_dispatch_stack_at",
    schema_of=f"{_an_operator}->_schema",
    call_of=f"{_an_operator}->_op",
    call_at_key_of=f"{_an_operator}->_op_dk",
    next_node_number="torch._C._autograd:_get_sequence_nr",
    number_method_of="torch._C:_FunctionBase->_sequence_nr",
    running_node="torch._C:_current_autograd_node",
    running_task="torch._C:_current_graph_task_id",
    run_backward="torch.autograd.graph:_engine_run_backward",
)
boxed = PrivateNames(
    "devstreams.boxed",
    OpOverloadPacket="torch._ops:OpOverloadPacket",
    OpNamespace="torch._ops:_OpNamespace",
    key_set="torch._C:DispatchKeySet.from_raw_repr",
    keys_after_versioning="torch._C:_after_ADInplaceOrView_keyset",
    key_for_device="torch._C:_dispatch_key_for_device",
    has_kernel="torch._C:_dispatch_has_kernel_for_dispatch_key",
    find_operator="torch._C:_dispatch_find_schema_or_throw",
    operator_names="torch._C:_dispatch_get_all_op_names",
    call_boxed="torch._C:_dispatch_call_boxed",
    parse_schema="torch._C:parse_schema",
    mode_count="torch._C:_len_torch_dispatch_stack",
    any_requires_grad="torch._C:_any_requires_grad",
    spare_device_type="torch._C:_get_privateuse1_backend_name",
    new_handle="torch._C:_aoti.unsafe_alloc_void_ptr_from_tensor",
    take_handles="torch._C:_aoti.alloc_tensors_by_stealing_from_void_ptrs",
)

#: The methods of a host storage that move it to shared memory, and free the old.
SHARING_METHODS = [
    name
    for name in ("_share_fd_cpu_", "_share_filename_cpu_")
    if private_or(f"torch:UntypedStorage.{name}", None, "share memory before `pin`, not after")
]

view_base: Callable[[torch.Tensor], torch.Tensor | None] = private_or(
    "torch:Tensor->_base", lambda _: None, "a nest with a view of a parameter is refused late"
)
_TensorGuards = private_or("torch._C._dynamo.guards:TensorGuards", None)
_description = operator.attrgetter("shape", "dtype", "device", "requires_grad")


def unchanged(tensors: list[torch.Tensor]) -> Callable[[], bool]:
    """A test of whether these still have their shapes, strides, dtypes, devices and flags."""
    if _TensorGuards is not None:
        guards = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return functools.partial(guards.check, *tensors)

    def described() -> list[object]:
        return [(_description(t), t.stride(), t.is_conj(), t.is_neg()) for t in tensors]

    before = described()
    return lambda: described() == before
