"""`copy_blocks` over lists of layers, and with a conversion."""

import pytest
import torch
from hazards import values

import devstreams as ds
from devstreams.testing import stall


@pytest.mark.parametrize("widths", [[1024] * 6, [24] * 3, [1024, 600, 1024]], ids=str)
@pytest.mark.parametrize("count", [0, 1, 5])
def test_each_layer_gets_its_blocks(ds_stream, put, places, widths, count):
    expected = [put.noise(2, 9, width, seed=at) for at, width in enumerate(widths)]
    originals = [put.noise(2, 7, width, seed=at + 50) for at, width in enumerate(widths)]
    dsts, srcs = (
        [put(place, layer) for layer in layers]
        for place, layers in zip(places, (expected, originals), strict=True)
    )
    to, source = [8, 0, 3, 4, 6][:count], [2, 2, 6, 0, 1][:count]
    stall(ds_stream, 0.01)
    ds.copy_blocks(dsts, srcs, to, source, dim=1, stream=ds_stream).synchronize()
    for dst, wanted, original in zip(dsts, expected, originals, strict=True):
        wanted[:, to] = original[:, source]
        assert torch.equal(dst.cpu(), wanted)


def test_blocks_move_within_layers_of_which_two_are_one(ds_device, ds_stream):
    layers = [torch.arange(4.0).repeat(256, 1).T.contiguous().to(ds_device) for _ in range(9)]
    layers.append(layers[0])
    ds.copy_blocks(layers, layers, [0], [3], stream=ds_stream).wait()
    assert [layer[:, 7].tolist() for layer in layers] == [[3, 1, 2, 3]] * 10


BAD = {
    "a short layer": (lambda d, s: ([d[0], d[1][:2]], s), IndexError, r"at \[1\]: dst_index"),
    "a shape": (lambda d, s: (d, [s[0], s[1][:, :5]]), ValueError, r"at \[1\]: dst has shape"),
    "a length": (lambda d, s: (d, s[:1]), ValueError, "list of 2"),
    "twice": (lambda d, s: ([d[0], d[0]], s), ValueError, r"dst at \[0\] overlaps dst at \[1\]"),
    "crossed": (lambda d, s: (d, d[::-1]), ValueError, "overlaps src"),
    "twice, once within": (lambda d, s: ([d[0], d[0]], [d[0], s[1]]), ValueError, "overlaps"),
    "read, once within": (lambda d, s: (d, [d[0], d[0]]), ValueError, "overlaps"),
    "nothing": (lambda d, s: ([], []), ValueError, "at least one"),
}


@pytest.mark.parametrize(("make", "error", "message"), BAD.values(), ids=BAD)
def test_a_bad_layer_is_refused_and_nothing_moves(put, full, make, error, message):
    dsts, srcs = [full(0).view(4, 256) for _ in range(2)], [full(1).view(4, 256) for _ in range(2)]
    with pytest.raises(error, match=message):
        ds.copy_blocks(*make(dsts, srcs), [3], [0])
    assert [values(dst) for dst in dsts] == [[0], [0]]


@pytest.mark.parametrize("dim", [0, 1])
def test_blocks_are_converted_by_each_method(put, places, each_method, dim):
    original = torch.randn(21, 21, 40).to(torch.bfloat16)
    to, source = torch.randperm(21)[:13], torch.randint(21, (13,))
    expected = torch.zeros(21, 21, 40).index_copy_(
        dim, to, original.index_select(dim, source).float()
    )
    dst, src = put(places[0], torch.zeros(21, 21, 40)), put(places[1], original)
    for method, run in each_method(dst, src, to, source, dim=dim):
        ds.copy(dst, torch.zeros(21, 21, 40)).synchronize()
        run().synchronize()
        assert torch.equal(dst.cpu(), expected), method


def test_each_layer_may_overlap_its_own_source(ds_device):
    layers = [torch.arange(8.0).repeat(256, 1).T.contiguous().to(ds_device) for _ in range(3)]
    ds.copy_blocks([each[:6] for each in layers], [each[2:] for each in layers], [0], [5]).wait()
    assert [values(layer[0]) for layer in layers] == [[7]] * 3
