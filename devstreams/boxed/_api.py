"""The names that `devstreams.boxed` exports."""

from devstreams._core import private
from devstreams.boxed._call import call
from devstreams.boxed._register import register
from devstreams.boxed._shim import load_library

__all__ = ["call", "load_library", "register"]

private.boxed.require()
