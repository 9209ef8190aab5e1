"""Shows a branch the inputs and outputs of compiled graphs, whose own calls bypass every mode.

Dynamo compiles a function anew under a function mode, and traces the mode too. The watcher uses
that moment to have the graph's callable wrapped, so that running it looks like one call of torch's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.overrides import handle_torch_function, has_torch_function_unary

from devstreams._core import private


class CompiledGraph:
    def __init__(self, run: Callable[..., object]) -> None:
        self._run = run

    def __call__(self, *inputs: object) -> object:
        if has_torch_function_unary(None):  # Each mode steps aside, and then calls this again.
            return handle_torch_function(self, (), *inputs)
        return self._run(*inputs)


class _Compiler:
    def __init__(self, backend: Callable[..., Any]) -> None:
        functools.update_wrapper(self, backend, updated=())
        self._backend = backend

    def __call__(self, *graph: object, **options: object) -> Callable[..., object]:
        run = CompiledGraph(self._backend(*graph, **options))
        return lambda *inputs: run(*inputs)  # Dynamo wants a function.


@private.runs_while_tracing
def expose_this_graph() -> None:
    private.wrap_backend(
        lambda backend: backend if type(backend) is _Compiler else _Compiler(backend)
    )
