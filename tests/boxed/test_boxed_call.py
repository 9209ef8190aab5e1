import contextlib
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from devstreams import boxed

DTYPES = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64"
DTYPES += " complex32 complex64 complex128 float8_e5m2 float8_e4m3fn float8_e5m2fnuz"
DTYPES += " float8_e4m3fnuz"
if torch.__version__ >= "2.11":  # Earlier, the stable ABI has no codes for these.
    DTYPES += " float8_e8m0fnu float4_e2m1fn_x2"
LAYOUTS = "strided sparse_coo sparse_csr sparse_csc sparse_bsr sparse_bsc jagged _mkldnn"
FORMATS = "contiguous_format preserve_format channels_last channels_last_3d"


def members(names):
    return st.sampled_from([getattr(torch, name) for name in names.split()])


PLAIN = {
    "Tensor": st.builds(torch.ones, st.integers(0, 3)),
    "int": st.integers(-(2**63), 2**63 - 1),
    "SymInt": st.integers(-(2**62), 2**63 - 1),
    "float": st.floats(),
    "bool": st.booleans(),
    "str": st.text(),
    "ScalarType": members(DTYPES),
    "Layout": members(LAYOUTS),
    "MemoryFormat": members(FORMATS),
    "Device": st.sampled_from(["cpu", "cpu:0", "meta", "cuda", "cuda:127"]).map(torch.device),
}
VALUES = PLAIN | {f"{kind}?": st.none() | values for kind, values in PLAIN.items()}
VALUES |= {f"{kind}[]": st.lists(VALUES[kind], max_size=4) for kind in ("Tensor?", *PLAIN)}
VALUES["int[]?"] = st.none() | VALUES["int[]"]
VALUES["int[][]"] = st.lists(VALUES["int[]"], max_size=3)
quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize("kind", VALUES)
def test_an_operator_sees_what_torch_ops_would_give_it(python_operator, kind):
    seen = []
    name = python_operator(f"({kind} x) -> ()", seen.append)
    operator = getattr(torch.ops.boxed_tests, name.partition("::")[2])

    @quick
    @given(VALUES[kind])
    def check(value):
        assert boxed.call(name, value) is None
        operator(value)
        assert repr(seen[-2]) == repr(seen[-1])

    check()


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("other", ["same", "bool[]?"])
def test_values_come_back_from_a_c_kernel(c_kernels, new_name, kind, other):
    name = new_name()
    second = kind if other == "same" else other
    schema = f"({kind} x, Tensor t, {second} y) -> ({kind}, Tensor, {second})"
    boxed.register(name, schema, c_kernels.echo, "cpu")

    @quick
    @given(VALUES[kind], VALUES[kind] if other == "same" else st.none())
    def check(first, last):
        values = (first, torch.zeros(1), last)
        assert repr(boxed.call(name, *values)) == repr(values)

    check()


X = torch.arange(24.0).reshape(1, 2, 3, 4).sin()


@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("mul.Tensor", (X, X), {}),
        ("max.dim", (X, -1), {}),
        ("sum.dim_IntList", (X, (1, 2)), {"dtype": torch.float64}),
        ("sum.dim_IntList", (X, None, numpy.True_), {}),
        ("sum.dim_IntList", (), {"dim": [numpy.int32(1)], "self": X}),
        ("cat.default", ([X, X + 1],), {"dim": 2}),
        ("split.Tensor", (X, 3, 3), {}),
        ("index.Tensor", (X, [None, torch.tensor([1, 0])]), {}),
        ("gelu.default", (X,), {}),
        ("gelu.default", (X,), {"approximate": "tanh"}),
        ("avg_pool2d.default", (X, 2), {}),
        ("view.default", (X, torch.Size([6, 4])), {}),
        ("contiguous.default", (X.mT,), {}),
        ("contiguous.default", (X,), {"memory_format": torch.channels_last}),
        ("zeros.default", ([2],), {"device": "cpu", "layout": torch.strided}),
        ("tril_indices.default", (3, 3), {}),
        ("native_layer_norm.default", (X, [4], None, X[0, 0, 0], 1), {}),
        ("bernoulli.default", (torch.ones(3),), {}),
        ("_choose_qparams_per_tensor.default", (X,), {}),
        ("equal.default", (X, X), {}),
    ],
)
def test_builtin_operators_agree_with_torch_ops(name, args, kwargs):
    packet, overload = name.split(".")
    expected = getattr(getattr(torch.ops.aten, packet), overload)(*args, **kwargs)
    for result in (
        boxed.call(f"aten::{name}", *args, **kwargs),
        boxed.call(f"aten::{packet}", *args, overload=overload, **kwargs),
    ):
        assert type(result) is type(expected)
        torch.testing.assert_close(result, expected, rtol=0, atol=0, check_stride=True)


def test_an_argument_may_be_called_name(python_operator):
    name = python_operator("(str name) -> str", str.upper)
    assert boxed.call(name, name="a\0é") == "A\0É"


def test_an_in_place_operator_returns_its_argument():
    x = torch.ones(2)
    assert boxed.call("aten::neg_", x) is x
    assert (x.tolist(), x._version) == ([-1, -1], 1)


def test_an_undefined_result_is_none():
    mask = [True, False, False]
    _, mean, deviation = torch.native_layer_norm(X, [4], None, None, 1e-5)
    arguments = (X, X, [4], mean, deviation, None, None, mask)
    assert boxed.call("aten::native_layer_norm_backward", *arguments)[1:] == (None, None)


def test_gradients_flow_through_a_call():
    x = torch.tensor(3.0, requires_grad=True)
    boxed.call("aten::mul.Tensor", x, x).backward()
    assert x.grad == 6


def test_a_call_compiles_into_one_graph():
    def function(x):
        return boxed.call("aten::sum", boxed.call("aten::neg", x), [1], overload="dim_IntList")

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(X), -X.sum(1))


def test_threads_call_at_once():
    def work(value):
        x = torch.tensor(value)
        return {boxed.call("aten::neg", x).item() for _ in range(300)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{0}, {-1}, {-2}, {-3}]


def test_a_redefined_operator_is_called_by_its_new_schema():
    for kind, value in (("int", 7), ("str", "seven")):
        with torch.library._scoped_library("boxed_scoped", "FRAGMENT") as library:
            library.define(f"twice({kind} x) -> {kind}")
            library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
            assert boxed.call("boxed_scoped::twice", value) == value * 2


def test_the_exception_of_a_dispatch_mode_keeps_its_type():
    class Refuse(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            raise LookupError(str(function))

    with Refuse(), pytest.raises(LookupError, match=r"aten\.neg"):
        boxed.call("aten::neg", X)


BAD_CALLS = [
    (ValueError, "no operator aten::missing$", "aten::missing", (X,), {}),
    (ValueError, r"no operator aten::mul; it has .*aten::mul\.Tensor", "aten::mul", (X, X), {}),
    (ValueError, r"no operator aten::add\.int", "aten::add.int", (1, 2), {}),
    (ValueError, "'ns::op'", "neg", (X,), {}),
    (ValueError, "'ns::op'", "aten::neg\0x", (X,), {}),
    (ValueError, "names another", "aten::mul.Tensor", (X, X), {"overload": "out"}),
    (TypeError, "name must be a str", None, (X,), {}),
    (TypeError, "overload must be a str", "aten::neg", (X,), {"overload": None}),
    (TypeError, "argument alpha has type .* no encoding", "aten::add.Tensor", (X, X), {}),
    (TypeError, "argument min has type .* no encoding", "aten::clamp", (X, 0), {}),
    (TypeError, "result 0 has type .* no encoding", "aten::item", (X,), {}),
    (TypeError, "argument other is missing", "aten::mul.Tensor", (X,), {}),
    (TypeError, "at most 1 positional", "aten::gelu", (X, "tanh"), {}),
    (TypeError, "no argument axis; it takes .tensors, dim.", "aten::cat", ([X],), {"axis": 0}),
    (TypeError, "dim was given twice", "aten::cat", ([X], 0), {"dim": 0}),
    (TypeError, "other must be a Tensor, not NoneType", "aten::mul.Tensor", (X, None), {}),
    (TypeError, r"tensors\[1\] must be a Tensor, not int", "aten::cat", ([X, 1],), {}),
    (TypeError, "must be a list or a tuple, not Tensor", "aten::cat", (X,), {}),
    (TypeError, "dim must be an int, not float", "aten::cat", ([X], 1.0), {}),
    (TypeError, "dim must be an int, not bool", "aten::max.dim", (X, True), {}),
    (TypeError, "keepdim must be a bool, not int", "aten::max.dim", (X, 0, 1), {}),
    (TypeError, "p must be a float, not str", "aten::dropout", (X, "0.5", True), {}),
    (TypeError, "must be a str, not bytes", "aten::gelu", (X,), {"approximate": b"tanh"}),
    (TypeError, r"must be a torch\.dtype, not int", "aten::sum", (X,), {"dtype": 6}),
    (ValueError, "64-bit integer", "aten::cat", ([X], 2**63), {}),
    (ValueError, "64-bit float", "aten::dropout", (X, 10**400, True), {}),
    (ValueError, "surrogates", "aten::gelu", (X,), {"approximate": "\ud800"}),
    (ValueError, "qint8, which has no encoding", "aten::sum", (X,), {"dtype": torch.qint8}),
    (ValueError, "not a device", "aten::ones_like", (X,), {"device": "gpu"}),
    (ValueError, "xla, which has no encoding", "aten::ones_like", (X,), {"device": "xla"}),
]


@pytest.mark.parametrize(("error", "message", "name", "args", "kwargs"), BAD_CALLS)
def test_a_bad_call_is_refused_and_keeps_nothing(error, message, name, args, kwargs):
    holders = X._use_count()
    with pytest.raises(error, match=message):
        boxed.call(name, *args, **kwargs)
    assert X._use_count() == holders


def test_the_cause_of_an_operators_failure_is_reported(capfd):
    with pytest.raises(RuntimeError, match="aten::view failed") as caught:
        boxed.call("aten::view", X, [5])
    report = str(caught.value)
    if "stderr" in report:
        report = capfd.readouterr().err
    assert "invalid for input of size 24" in report


@contextlib.contextmanager
def stderr_discarded():
    """Torch 2.11 logs a backtrace for every failure."""
    saved = os.dup(2)
    with open(os.devnull, "wb") as sink:
        os.dup2(sink.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def test_100000_calls_leak_no_tensor(c_kernels, new_name):
    nested, mixed = new_name(), new_name()
    schema = "(Tensor? a, Tensor?[] b, Tensor? c) -> (Tensor?, Tensor?[], Tensor?)"
    boxed.register(nested, schema, c_kernels.echo, "cpu")
    boxed.register(mixed, "(Tensor a, int b) -> (Tensor, int)", c_kernels.echo, "cpu")
    x = torch.ones(2)
    references = sys.getrefcount(x)
    storages = [StorageWeakRef(x.untyped_storage())]
    for _ in range(1000):
        for _ in range(20):
            storages.append(StorageWeakRef(boxed.call("aten::neg", x).untyped_storage()))
            boxed.call("aten::split.Tensor", x, 1)
            boxed.call(nested, x, [None, x], None)
            boxed.call(mixed, x, 1)
            with pytest.raises(TypeError):
                boxed.call(nested, x, [x, x], "refused after the others were accepted")
        with stderr_discarded(), pytest.raises(RuntimeError):
            boxed.call("aten::cat", [x, x], 5)
    gc.collect()
    assert (x._use_count(), sys.getrefcount(x)) == (1, references)
    del x
    assert all(storage.expired() for storage in storages)
