"""The simulated CANN runtime's operators give the CPU's values, so other tests can rely on them."""

import pytest
import torch
from torch.nn import functional

pytestmark = pytest.mark.ds_backends("npu")

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.complex64,
]


def rows(x):
    return torch.tensor([2, 0], device=x.device)


def training_step(x, y):
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 5), torch.nn.ReLU(), torch.nn.Linear(5, 4), torch.nn.Tanh()
    ).to(x.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    (functional.mse_loss(model(x), y) + model(y).square().mean()).backward()
    optimizer.step()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


OPERATORS = {
    "fills": lambda x, y: torch.zeros_like(x) + torch.ones_like(x) + torch.full_like(x, 7),
    "fill a view": lambda x, y: x[:, 1:3].fill_(2)._base,
    "add": lambda x, y: torch.add(x, y[0], alpha=3).add_(2) + 1,
    "subtract": lambda x, y: 1 - torch.sub(x, y, alpha=2).sub_(y) - 3,
    "multiply": lambda x, y: (x * y * 2).mul_(y).mul_(3),
    "divide": lambda x, y: (x / y / 2).div_(y).div_(3),
    "host scalar": lambda x, y: torch.tensor(2.0) + x * torch.tensor(3.0),
    "remainder": lambda x, y: (x * 100).int() % 7 + (x * 100).int() // 7,
    "extremes": lambda x, y: torch.maximum(x, y) - torch.minimum(x, y) + x.clamp_min(0),
    "unary": lambda x, y: (-x).relu() + x.tanh() + x.abs().sqrt() + x.exp() + x.sin().sigmoid(),
    "compare": lambda x, y: torch.stack([x == x, x != y, x < y, x >= 0, (x > y) & (x <= 1)]),
    "where": lambda x, y: torch.where(x > 0, x, y),
    "equal": lambda x, y: torch.tensor([torch.equal(x, x.clone()), torch.equal(x, y)]),
    "sum": lambda x, y: x.sum() + x.sum(0) + x.mean(-1, keepdim=True),
    "max and min": lambda x, y: x.max() - x.min() + x.amax(0) - x.amin(0),
    "all and any": lambda x, y: torch.stack([(x > 0).all(), (x > 0).any()]),
    "arange": lambda x, y: torch.arange(3, 40, 5, device=x.device),
    "cat": lambda x, y: torch.cat([x, y[:, :2], x[:, :0]], dim=-1),
    "flip": lambda x, y: x.flip(0, 1),
    "index": lambda x, y: x[rows(x)][:, rows(x)],
    "index_select": lambda x, y: x.index_select(1, rows(x)),
    "index_copy": lambda x, y: x.index_copy(0, rows(x), y[:2]).index_copy_(1, rows(x), y[:, 2:]),
    "mm": lambda x, y: torch.mm(x, y.T) + torch.addmm(x[0, :3], x, y.T, beta=2, alpha=3),
    "matmul": lambda x, y: torch.stack([x, y]) @ y.T + x @ y[0],
    "training step": training_step,
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operator_matches_the_cpu(ds_device, name):
    def result(device):
        torch.manual_seed(0)
        return OPERATORS[name](torch.randn(3, 4).to(device), torch.randn(3, 4).to(device)).cpu()

    torch.testing.assert_close(result(ds_device), result("cpu"))


@pytest.mark.parametrize("source", DTYPES, ids=str)
@pytest.mark.filterwarnings("ignore:Casting complex values")
def test_strided_casts_match_the_cpu(ds_device, source):
    values = (torch.arange(60).reshape(3, 4, 5) * 1.37).to(source)
    for target in DTYPES:
        result = values.to(ds_device).permute(2, 0, 1)[1:].to(target).contiguous()
        assert torch.equal(result.cpu(), values.permute(2, 0, 1)[1:].to(target)), target


def test_random_numbers_have_their_distribution(ds_device):
    torch.manual_seed(0)
    normal = torch.randn(10_000, device=ds_device).cpu()
    uniform = torch.rand(10_000, device=ds_device).cpu()
    integers = torch.randint(3, 6, (100,), device=ds_device).cpu()
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((0, 1), abs=0.05)
    assert uniform.mean().item() == pytest.approx(0.5, abs=0.02)
    assert set(integers.tolist()) == {3, 4, 5}
