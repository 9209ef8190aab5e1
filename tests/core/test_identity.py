"""What a stream is: its queue, its fields, its priority, and how it compares."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hazards import rotation, values

import devstreams as ds
from devstreams.testing import stall


def generic(stream):
    return torch.Stream(**stream.pack()._asdict())


def most(backend, wanted):
    return wanted if backend.max_streams is None else min(wanted, backend.max_streams // 2)


def test_a_stream_is_one_of_torchs(ds_backend, ds_device, ds_stream):
    assert type(ds_stream) is ds_backend.stream_class
    assert isinstance(ds_stream, ds.Stream)
    assert isinstance(ds_stream, torch.Stream)
    assert (ds_stream.device, ds_stream.backend) == (ds_device, ds_backend)
    assert type(ds_stream)().device == ds_device
    assert not ds_stream.is_capturing()


def test_the_vendor_takes_our_stream(vendor, ds_stream):
    assert isinstance(ds_stream, vendor.Stream)
    with vendor.stream(ds_stream):
        assert ds.current_stream() == ds_stream
    with ds_stream:
        assert vendor.current_stream() == ds_stream


def test_live_streams_are_distinct_queues(ds_backend):
    count = most(ds_backend, 100)
    streams = [ds.Stream() for _ in range(count)]
    assert len({stream.native_handle for stream in streams}) == count
    assert len({*streams, ds.default_stream()}) == count + 1


def test_streams_made_on_many_threads_are_distinct(ds_backend):
    each, made = most(ds_backend, 64) // 4, []

    def make():
        for _ in range(each):
            ds.Stream()
            made.append(ds.Stream())

    threads = [threading.Thread(target=make) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(made)) == 4 * each


def test_dropped_streams_take_turns_as_torchs_do(ds_backend):
    many = [ds.Stream() for _ in range(most(ds_backend, 100))]
    del many
    turns = [ds.Stream().stream_id for _ in range(300)]
    assert 8 <= len(set(turns)) <= 32
    assert len(set(turns[-8:])) == 8


def test_a_busy_queue_waits_while_an_idle_one_is_free(ds_backend):
    stream = ds.Stream()
    busy = stream.pack()
    stall(stream, 1)
    del stream
    assert busy not in {stream.pack() for stream in rotation()}
    ds.Stream.unpack(*busy).synchronize()
    assert busy in {stream.pack() for stream in rotation()}


def test_a_loop_that_drops_busy_streams_makes_no_more_queues_than_torch(ds_backend):
    queues = set()
    for stream in rotation():
        queues.add(stream.pack())
        stall(stream, 0.1)
    assert len(queues) <= 32


def test_a_stream_for_each_call_does_not_expose_a_missing_record_stream(vendor, ds_device, full):
    hosts, main = [ds.empty_pinned(1 << 16).fill_(value) for value in range(4)], ds.current_stream()

    def load(host):
        with ds.Stream() as stream:
            weight = host.to(ds_device, non_blocking=True)
        main.wait_stream(stream)
        stream.synchronize()
        return weight

    full(0)
    for _ in range(40):
        load(hosts[0])
    stall(main, 0.3)
    results = [load(host) * 1 for host in hosts]
    assert [values(result) for result in results] == [[0], [1], [2], [3]]


def test_a_current_stream_is_not_reused(ds_backend):
    ds.set_stream(ds.Stream())
    current = ds.current_stream()
    assert current not in rotation()
    with ds.default_stream():
        assert current not in rotation()
    ds.set_stream(ds.default_stream())


def test_a_stream_current_on_another_thread_is_not_reused(ds_backend):
    selected, finish, theirs = threading.Event(), threading.Event(), []

    def hold():
        ds.set_stream(ds.Stream())
        with ds.default_stream():
            ds.set_stream(ds.default_stream())
        theirs.append(ds.current_stream())
        selected.set()
        finish.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    selected.wait(30)
    try:
        assert theirs[0] not in rotation()
    finally:
        finish.set()
        thread.join()
    assert theirs[0] in rotation()


@pytest.fixture(params=["with", "fork", "the vendor's with"])
def inside(ds_backend, request):
    """`inside(stream, fn)` calls `fn` with `stream` current, and then goes back."""
    if request.param == "fork":
        return lambda stream, fn: ds.fork(stream, fn).join()
    module = ds if request.param == "with" else request.getfixturevalue("vendor")

    def inside(stream, fn):
        with module.stream(stream):
            return fn()

    return inside


def on_a_new_thread(fn):
    """It is outside the scope that `ds_backend` opens, and what it selects ends with it."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn).result()


def frees_the_current_stream(program):
    def run():
        program()
        current = ds.current_stream()
        return on_a_new_thread(lambda: current in rotation())

    return on_a_new_thread(run)


def test_a_drop_inside_a_scope_does_not_free_the_stream_outside_it(inside):
    def program():
        ds.set_stream(ds.Stream())
        owners = [ds.Stream()]
        inside(ds.Stream.unpack(*owners[0].pack()), owners.clear)

    assert not frees_the_current_stream(program)


def test_a_selection_inside_a_scope_does_not_free_the_stream_outside_it(inside):
    def program():
        ds.set_stream(ds.Stream())
        inside(ds.Stream(), lambda: ds.set_stream(ds.default_stream()))

    assert not frees_the_current_stream(program)


def test_a_scope_of_the_default_stream_does_not_free_the_stream_outside_it(inside):
    def program():
        ds.set_stream(ds.Stream())
        current = ds.current_stream()
        assert inside(ds.default_stream(), lambda: current not in rotation())

    assert not frees_the_current_stream(program)


@pytest.mark.parametrize("scope", [ds.current_stream, ds.default_stream])
def test_a_stream_that_a_scope_goes_back_to_is_not_reused(ds_backend, scope):
    def program():
        owner = ds.Stream()
        ds.set_stream(owner)
        with scope():
            del owner

    assert not frees_the_current_stream(program)


def test_streams_that_were_set_in_turn_are_reused(ds_backend):
    def program():
        for _ in range(100):
            ds.set_stream(ds.Stream())
            yield ds.current_stream()

    assert len(on_a_new_thread(lambda: set(program()))) <= 36


def test_a_weak_reference_to_a_dropped_stream_is_safe(ds_backend):
    references = [weakref.ref(ds.Stream()) for _ in range(50)]
    gc.collect()
    assert all(ref() is None or ref().backend is ds_backend for ref in references)


def test_the_fields_are_read_only(ds_stream):
    for name in ("stream_id", "device_index", "device_type", "priority", "native_handle"):
        with pytest.raises(AttributeError):
            setattr(ds_stream, name, 5)


def test_pack_and_unpack(ds_stream):
    for stream in (ds_stream, ds.default_stream()):
        packed = stream.pack()
        assert packed == (stream.stream_id, stream.device_index, stream.device_type)
        assert ds.Stream.unpack(*packed) == stream
        assert ds.Stream(**packed._asdict()) == stream


def test_unpack_takes_a_stream_of_torchs_pool(vendor):
    theirs = vendor.Stream()
    assert ds.Stream.unpack(theirs.stream_id, theirs.device_index, theirs.device_type) == theirs


@pytest.mark.parametrize(
    ("field", "value", "error"),
    [
        ("device_index", 256, ValueError),
        ("device_index", -2, ValueError),
        ("device_type", 99, ValueError),
        ("device_type", 256, ValueError),
        ("stream_id", 0x7F00_0000_1230, ValueError),
        ("stream_id", 1_000_001, ValueError),
        ("stream_id", -1, ValueError),
        ("stream_id", 1 << 70, ValueError),
        ("stream_id", 1.0, TypeError),
        ("device_index", "0", TypeError),
    ],
)
def test_unpack_refuses_a_bad_field(ds_stream, field, value, error):
    with pytest.raises(error, match=field):
        ds.Stream.unpack(*ds_stream.pack()._replace(**{field: value}))


def test_the_constructor_needs_all_three_fields(ds_stream):
    with pytest.raises(TypeError, match="all of"):
        ds.Stream(stream_id=ds_stream.stream_id)


def test_a_live_streams_handle_gives_an_equal_stream(ds_stream):
    for stream in (ds_stream, ds.default_stream()):
        borrowed = ds.Stream.from_handle(stream.native_handle)
        assert borrowed == stream == ds.as_stream(stream.native_handle, stream.device)
        assert (borrowed.pack(), hash(borrowed)) == (stream.pack(), hash(stream))


@pytest.mark.parametrize(
    ("handle", "error"),
    [
        (-8, ValueError),
        (1 << 64, ValueError),
        (999_999, ValueError),
        ("8", TypeError),
        (True, TypeError),
    ],
)
def test_a_bad_handle_is_refused(ds_backend, handle, error):
    with pytest.raises(error):
        ds.Stream.from_handle(handle)


def test_equality_follows_pythons_rules(ds_stream):
    same, other = generic(ds_stream), ds.Stream()
    for a, b, equal in [
        (ds_stream, ds_stream, True),
        (ds_stream, same, True),
        (ds_stream, other, False),
        (ds_stream, generic(other), False),
        (ds_stream, torch.Stream(stream_id=987_654, device_index=-1, device_type=0), False),
        (ds_stream, None, False),
        (ds_stream, ds_stream.native_handle, False),
        (ds_stream, "junk", False),
    ]:
        assert (a == b, b == a, a != b, b != a) == (equal, equal, not equal, not equal)
    assert {ds_stream: 1}[ds.as_stream(same)] == 1


def test_equality_with_the_vendors_stream(vendor):
    theirs = vendor.Stream()
    ours = ds.as_stream(theirs)
    assert (ours == theirs, theirs == ours, ours != theirs, theirs != ours) == (
        True,
        True,
        False,
        False,
    )
    assert ds.Stream.from_handle(ours.native_handle) == theirs


def test_a_module_that_holds_a_stream_can_be_copied(ds_stream):
    module = torch.nn.Linear(2, 2)
    module.stream, module.backend = ds_stream, ds_stream.backend
    twin = copy.deepcopy(module)
    assert twin.stream == ds_stream == copy.copy(ds_stream)
    assert twin.backend is ds_stream.backend


def test_priority_is_clamped_to_the_range(ds_backend, ds_stream):
    least, greatest = ds_backend.priority_range()
    assert least >= 0 >= greatest
    assert ds_stream.priority == 0
    assert ds_stream.priority_range() == (least, greatest)
    assert ds.Stream.priority_range() == type(ds_stream).priority_range() == (least, greatest)
    for asked in (*range(greatest - 1, least + 2), 10**30, -(10**30)):
        assert ds.Stream(priority=asked).priority == max(greatest, min(least, asked))


@pytest.mark.parametrize("priority", [0.5, "high", None, True])
def test_a_priority_must_be_an_integer(ds_backend, priority):
    with pytest.raises(TypeError, match="priority"):
        ds.Stream(priority=priority)


@pytest.mark.parametrize("value", [None, "cuda", 1.5, True, [], torch.tensor(0)])
def test_as_stream_refuses_other_things(ds_backend, value):
    with pytest.raises(TypeError, match="a stream is"):
        ds.as_stream(value)


def test_torchs_cpu_streams_are_the_default_one():
    default = ds.default_stream("cpu")
    assert ds.as_stream(torch.Stream("cpu")) == default == ds.as_stream(torch.cpu.Stream())


def test_backends_do_not_mix(vendor, ds_stream):
    host = ds.Stream("cpu")
    assert host != ds_stream
    for a, b in ((host, ds_stream), (ds_stream, host)):
        for mix in (
            lambda a, b: a.wait_stream(b),
            lambda a, b: a.wait_event(b.record_event()),
            lambda a, b: ds.Event(a.device).record(b),
            lambda a, b: ds.as_stream(a, b.device),
            lambda a, b: type(a)(b.device),
        ):
            with pytest.raises(ValueError, match="cpu"):
                mix(a, b)


def test_a_stream_that_is_selected_by_another_name_keeps_its_queue(ds_backend):
    owner = ds.Stream()
    with ds.Stream.unpack(*owner.pack()) as twin:
        del owner
        assert twin not in on_a_new_thread(lambda: [ds.Stream() for _ in range(4)])
