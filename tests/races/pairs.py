"""Pairs of programs, one racy and one fixed. `benchmarks/races.py` scores detectors on them too.

Each is a function of a `Kit` and of `fixed`. Most use only what our streams share with torch's, so
that they run on either kind.
"""

import threading
from typing import NamedTuple

import torch

import devstreams as ds

READ = "unordered read after a write"
OVERWRITE = "unordered write after a read"
WRITE = "unordered write after a write"
REUSE = "memory reused while in use"
HOST_READ = "host read of an unfinished download"
HOST_WRITE = "host write to an unfinished upload's source"

PAIRS = {}


class Pair(NamedTuple):
    program: object
    kind: str
    #: Whether it calls devstreams for more than its streams.
    needs_us: bool


def pair(kind, needs_us=False):
    def register(program):
        PAIRS[program.__name__] = Pair(program, kind, needs_us)
        return program

    return register


class Kit:
    """Three streams, ours or those of `vendor`, and ways to make tensors."""

    def __init__(self, device, vendor=None):
        self.device, self.vendor = device, vendor
        module = vendor or ds
        self.main = module.current_stream()
        self.side, self.third = module.Stream(), module.Stream()
        self.Event, self.on = module.Event, module.stream

    def ones(self, *shape):
        """A tensor that every stream may use."""
        tensor = torch.ones(shape or (8, 8), device=self.device)
        self.main.synchronize()
        return tensor

    def pinned(self):
        return ds.empty_pinned(8, 8, device=self.device).fill_(2)

    def record_stream(self, tensor, stream):
        if self.vendor:
            tensor.record_stream(stream)
        else:
            ds.record_stream(tensor, stream)

    def synchronize(self):
        (self.vendor or ds.get_backend(self.device)).synchronize()

    def download(self):
        """A host tensor that `side` is filling, and the event that marks the end."""
        host, x = self.pinned(), self.ones()
        with self.on(self.side):
            host.copy_(x, non_blocking=True)
        self.record_stream(x, self.side)
        return host, self.side.record_event()

    def upload(self):
        """A host tensor that `side` is reading, and the event that marks the end."""
        host = self.pinned()
        with self.on(self.side):
            torch.empty(8, 8, device=self.device).copy_(host, non_blocking=True)
        return host, self.side.record_event()


# Between streams


@pair(READ)
def compute_at_once_after_an_upload(kit, fixed):
    host, weight = kit.pinned(), kit.ones()
    with kit.on(kit.side):
        weight.copy_(host, non_blocking=True)
    if fixed:
        kit.main.wait_stream(kit.side)
    return weight @ weight


@pair(READ)
def side_stream_starts_before_its_input_is_made(kit, fixed):
    x = kit.ones() * 2
    if fixed:
        kit.side.wait_stream(kit.main)
    with kit.on(kit.side):
        return x + 1


@pair(OVERWRITE)
def bucket_refilled_while_communication_reads_it(kit, fixed):
    bucket, received = kit.ones(), kit.ones()
    with kit.on(kit.side):
        received.add_(bucket)
    if fixed:
        kit.main.wait_stream(kit.side)
    bucket.zero_()


@pair(READ)
def reader_waits_for_one_of_two_fillers(kit, fixed):
    bucket = kit.ones()
    with kit.on(kit.side):
        bucket[:4].fill_(2)
    with kit.on(kit.third):
        bucket[4:].fill_(3)
    kit.main.wait_stream(kit.side)
    if fixed:
        kit.main.wait_stream(kit.third)
    return bucket.sum()


@pair(WRITE)
def two_streams_accumulate_into_one_tensor(kit, fixed):
    total, term = kit.ones(), kit.ones()
    with kit.on(kit.side):
        total.fill_(0)
    if fixed:
        kit.third.wait_stream(kit.side)
    with kit.on(kit.third):
        torch.add(term, term, out=total)


@pair(WRITE)
def slices_overlap_by_one_element(kit, fixed):
    x = kit.ones(16)
    with kit.on(kit.side):
        x[: 8 if fixed else 9].fill_(2)
    x[8:].fill_(3)


@pair(WRITE)
def columns_overlap(kit, fixed):
    x = kit.ones()
    with kit.on(kit.side):
        x[:, : 4 if fixed else 5].fill_(2)
    x[:, 4:].fill_(3)


@pair(READ)
def a_row_crosses_a_column(kit, fixed):
    x = kit.ones()
    with kit.on(kit.side):
        x[:, 5].fill_(2)
    return (x[3, :5] if fixed else x[3]) + 1


@pair(READ)
def strides_of_two_and_three_meet(kit, fixed):
    x = kit.ones(64)
    with kit.on(kit.side):
        x[::2].fill_(2)
    return (x[1::6] if fixed else x[1::3]) + 1


@pair(READ)
def a_view_of_another_dtype(kit, fixed):
    x = kit.ones(16)
    with kit.on(kit.side):
        x[3:4].fill_(2)
    return x.view(torch.uint8)[16 if fixed else 15 :].clone()


@pair(READ)
def contiguous_copies_a_transposed_view(kit, fixed):
    x = kit.ones()
    with torch.inference_mode():
        with kit.on(kit.side):
            x.fill_(2)
        return x.contiguous() if fixed else x.t().contiguous()


@pair(READ)
def event_recorded_before_the_work(kit, fixed):
    x, event = kit.ones(), kit.Event()
    with kit.on(kit.side):
        event.record()
        x.mul_(2)
        if fixed:
            event.record()
    event.wait()
    return x + 1


@pair(READ)
def event_recorded_again_after_the_wait(kit, fixed):
    x, event = kit.ones(), kit.side.record_event()
    kit.main.wait_event(event)
    with kit.on(kit.side):
        x.mul_(2)
    kit.side.record_event(event)
    if fixed:
        kit.main.wait_event(event)
    return x + 1


@pair(READ)
def wait_in_the_wrong_direction(kit, fixed):
    x = kit.ones()
    with kit.on(kit.side):
        x.mul_(2)
    waiter, other = (kit.main, kit.side) if fixed else (kit.side, kit.main)
    waiter.wait_stream(other)
    return x + 1


@pair(READ)
def chain_of_events_with_a_link_missing(kit, fixed):
    x = kit.ones()
    with kit.on(kit.side):
        x.mul_(2)
    if fixed:
        kit.third.wait_event(kit.side.record_event())
    kit.main.wait_event(kit.third.record_event())
    return x + 1


@pair(READ)
def host_waits_for_the_wrong_stream(kit, fixed):
    x = kit.ones()
    with kit.on(kit.side):
        x.mul_(2)
    (kit.side if fixed else kit.third).synchronize()
    return x + 1


@pair(READ)
def item_waits_only_for_the_current_stream(kit, fixed):
    x, flag = kit.ones(), kit.ones(1)
    with kit.on(kit.side):
        x.mul_(2)
    with kit.on(kit.side if fixed else kit.main):
        flag.item()
    return x + 1


@pair(READ)
def device_synchronised_too_early(kit, fixed):
    x = kit.ones()
    kit.synchronize()
    with kit.on(kit.side):
        x.mul_(2)
    if fixed:
        kit.synchronize()
    return x.tolist()


@pair(OVERWRITE)
def double_buffer_overwritten_while_in_use(kit, fixed):
    host, slots, x = kit.pinned(), [kit.ones(), kit.ones()], kit.ones()
    for step in range(4):
        if fixed:
            kit.side.wait_stream(kit.main)
        with kit.on(kit.side):
            slots[step % 2].copy_(host, non_blocking=True)
        kit.main.wait_stream(kit.side)
        x = x @ slots[step % 2]


@pair(READ)
def one_tensor_of_a_list(kit, fixed):
    parts = [kit.ones() for _ in range(3)]
    with kit.on(kit.side):
        parts[2].mul_(2)
    return torch.cat(parts[:2] if fixed else parts)


@pair(READ)
def pages_chosen_by_an_index(kit, fixed):
    cache, pages = kit.ones(), kit.ones(2, 8)
    written, read = (torch.tensor(rows).to(kit.device) for rows in ([1, 5], [0, 4 + (not fixed)]))
    kit.main.synchronize()
    with kit.on(kit.side):
        cache.index_copy_(0, written, pages)
    return cache.index_select(0, read)


@pair(READ)
def batch_norm_updates_its_statistics(kit, fixed):
    x, mean, variance = kit.ones(), kit.ones(8), kit.ones(8)
    with kit.on(kit.side):
        torch.nn.functional.batch_norm(x, mean, variance, training=not fixed)
    return mean + 1


@pair(READ)
def gradient_reduced_before_backward_has_made_it(kit, fixed):
    weight = kit.ones().requires_grad_()
    (kit.ones() @ weight).sum().backward()
    if fixed:
        kit.side.wait_stream(kit.main)
    with kit.on(kit.side):
        return weight.grad * 0.5


@pair(READ)
def gradient_hook_sends_without_waiting(kit, fixed):
    weight, bucket = kit.ones().requires_grad_(), kit.ones()

    def send(parameter):
        if fixed:
            kit.side.wait_stream(kit.main)
        with kit.on(kit.side):
            bucket.copy_(parameter.grad)

    weight.register_post_accumulate_grad_hook(send)
    (kit.ones() @ weight).sum().backward()


@pair(OVERWRITE)
def saved_activation_overwritten_during_backward(kit, fixed):
    weight, x = kit.ones().requires_grad_(), kit.ones()
    loss = (x @ weight).sum()
    kit.side.wait_stream(kit.main)
    loss.backward()
    if fixed:
        kit.side.wait_stream(kit.main)
    with kit.on(kit.side):
        x.zero_()


@pair(READ)
def loader_thread_hands_over_without_an_event(kit, fixed):
    host, batch = kit.pinned(), kit.ones()

    def load():
        with kit.on(kit.side):
            batch.copy_(host, non_blocking=True)

    thread = threading.Thread(target=load)
    thread.start()
    thread.join()
    if fixed:
        kit.main.wait_stream(kit.side)
    return batch + 1


# Lifetime


@pair(REUSE)
def input_dropped_while_the_side_stream_reads_it(kit, fixed):
    x = kit.ones()
    with kit.on(kit.side):
        y = x + 1
    if fixed:
        kit.record_stream(x, kit.side)
    del x
    return y, torch.zeros(8, 8, device=kit.device)


@pair(REUSE)
def upload_dropped_after_a_correct_wait(kit, fixed):
    host = kit.pinned()
    for _ in range(2):
        with kit.on(kit.side):
            weight = torch.empty(8, 8, device=kit.device).copy_(host, non_blocking=True)
        kit.main.wait_stream(kit.side)
        weight @ weight
        if fixed:
            kit.record_stream(weight, kit.main)
        del weight


@pair(REUSE)
def dropped_before_the_wait_that_replaces_record_stream(kit, fixed):
    x = kit.ones()
    with kit.on(kit.side):
        y = x + 1
    if fixed:
        kit.main.wait_stream(kit.side)
    del x
    return y, torch.zeros(8, 8, device=kit.device)


@pair(REUSE)
def recorded_on_the_wrong_stream(kit, fixed):
    x = kit.ones()
    with kit.on(kit.side):
        y = x[2:4] + 1
    kit.record_stream(x, kit.side if fixed else kit.third)
    del x
    return y, torch.empty(8, 8, device=kit.device)


@pair(REUSE)
def storage_resized_to_nothing_while_in_use(kit, fixed):
    x = kit.ones()
    with kit.on(kit.side):
        y = x + 1
    if fixed:
        kit.record_stream(x, kit.side)
    x.untyped_storage().resize_(0)
    x.untyped_storage().resize_(256)
    return y


@pair(WRITE)
def new_memory_filled_before_its_last_owner_is_done(kit, fixed):
    kit.ones().mul_(2)
    x = torch.empty(8, 8, device=kit.device)
    if fixed:
        kit.side.wait_stream(kit.main)
    with kit.on(kit.side):
        return x.fill_(3)


# The host


def read_early(name, read):
    def program(kit, fixed):
        host, done = kit.download()
        if fixed:
            done.synchronize()
        return read(host)

    program.__name__ = f"download_read_early_by_{name}"
    pair(HOST_READ)(program)


read_early("item", lambda host: host[0, 0].item())
read_early("numpy", lambda host: host.numpy())
read_early("tolist", lambda host: host.tolist())
read_early("printing", lambda host: f"{host}")
read_early("an_operator", lambda host: host.sum())


@pair(HOST_READ)
def a_stream_waits_for_the_download_but_the_host_does_not(kit, fixed):
    host, done = kit.download()
    kit.main.wait_event(done)
    if fixed:
        kit.main.synchronize()
    return host.sum()


@pair(HOST_READ)
def download_not_polled(kit, fixed):
    host, done = kit.download()
    while fixed and not done.query():
        pass
    return host.tolist()


@pair(HOST_READ)
def download_on_the_current_stream(kit, fixed):
    host = kit.pinned()
    host.copy_(kit.ones(), non_blocking=not fixed)
    return host.sum()


@pair(HOST_WRITE)
def pinned_buffer_refilled_too_early(kit, fixed):
    host, done = kit.upload()
    if fixed:
        done.synchronize()
    host.fill_(3)


@pair(HOST_WRITE)
def pinned_source_given_to_its_next_owner(kit, fixed):
    """What a raw copy suffers from torch's pinned allocator, with a free list in its place."""
    free_list = [kit.upload()[0]]
    while fixed and not kit.side.query():
        pass
    free_list.pop()[0, 0] = 7


# Our own calls


@pair(READ, needs_us=True)
def our_copy_not_waited_for(kit, fixed):
    weight = kit.ones()
    done = ds.copy(weight, kit.pinned(), stream=kit.side)
    if fixed:
        done.wait()
    return weight @ weight


@pair(READ, needs_us=True)
def with_does_not_order_our_copy(kit, fixed):
    """The way in which a raw call overtakes queued work, as far as a program can show it."""
    x, y = kit.ones(), kit.ones()
    x.mul_(2)
    if fixed:
        return ds.copy(y, x, stream=kit.side)
    with kit.on(kit.side):
        return ds.copy(y, x)


@pair(HOST_READ, needs_us=True)
def our_strided_download_read_early(kit, fixed):
    host = kit.pinned()
    ds.copy(host[:, :4], kit.ones(8, 4), stream=kit.side)
    return (host[:, 4:] if fixed else host[:, 3:]).tolist()


@pair(HOST_WRITE, needs_us=True)
def our_uploads_source_refilled_instead_of_dropped(kit, fixed):
    host = kit.pinned()
    ds.copy(kit.ones(), host, stream=kit.side)
    if fixed:
        host = kit.pinned()
    host.fill_(3)


@pair(READ, needs_us=True)
def pages_read_while_they_are_swapped_in(kit, fixed):
    cache, pages = kit.ones(), torch.tensor([0, 6 if fixed else 5]).to(kit.device)
    ds.copy_blocks(cache, kit.pinned(), [5, 2], [0, 1], stream=kit.side)
    return cache.index_select(0, pages)


@pair(WRITE, needs_us=True)
def two_swaps_share_a_page(kit, fixed):
    cache, host = kit.ones(), kit.pinned()
    ds.copy_blocks(cache, host, [5, 2], [0, 1], dim=1, stream=kit.side)
    ds.copy_blocks(cache, host, [3, 4 if fixed else 2], [0, 1], dim=1, stream=kit.third)


@pair(HOST_READ, needs_us=True)
def pitched_download_read_early(kit, fixed):
    host = kit.pinned()
    ds.memcpy_2d_async(host, kit.ones(), 32, 32, 8, 8, stream=kit.side)
    return host[:, 2 if fixed else 1].sum()


@pair(OVERWRITE, needs_us=True)
def forks_input_changed_before_the_join(kit, fixed):
    x = kit.ones()
    branch = ds.fork(kit.side, torch.neg, x)
    if fixed:
        branch.join()
    x.zero_()
