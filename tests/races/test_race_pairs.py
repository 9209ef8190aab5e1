"""Each racy program is reported, as the same kind on every backend, and its fix is not."""

import pytest
from races.pairs import PAIRS, Kit

import devstreams as ds
from devstreams.backends.base import Tracer

pytestmark = pytest.mark.ds_no_race_check("racy on purpose")


@pytest.fixture(params=["our streams", "torch's streams"])
def kit(request, ds_backend, ds_device):
    if request.param == "our streams":
        return Kit(ds_device)
    if type(ds_backend.tracer) is Tracer:
        pytest.skip("the backend has no tracer for torch's own streams")
    return Kit(ds_device, request.getfixturevalue("vendor"))


@pytest.mark.parametrize("name", PAIRS)
def test_the_racy_program_is_reported_and_the_fixed_one_is_not(kit, name):
    if kit.device.type == "npu" and name.startswith("batch_norm"):
        pytest.skip("the simulated NPU has no batch norm")
    with ds.check_races():
        PAIRS[name].program(kit, fixed=True)
    kit.synchronize()
    with pytest.raises(ds.RaceError) as caught, ds.check_races():
        PAIRS[name].program(kit, fixed=False)
    assert str(caught.value).startswith(PAIRS[name].kind)
    assert str(caught.value).count("pairs.py") == 2
