"""Two experts overlap on two streams, eagerly and in a graph: `python examples/two_experts.py`."""

import torch

import devstreams as ds


def make_expert(width, hidden, device):
    layers = torch.nn.Linear(width, hidden), torch.nn.SiLU(), torch.nn.Linear(hidden, width)
    return torch.nn.Sequential(*layers).to(device)


def both(side, shared, routed, x):
    branch = ds.fork(side, shared, x)
    return routed(x) + branch.join()


def graphed(step, device):
    """`step` as a captured graph, on a device that has graphs."""
    if device.type != "cuda":
        return step
    graph, stream = torch.cuda.CUDAGraph(), ds.Stream(device)
    # Libraries set themselves up on first use, which cannot be captured.
    ds.fork(stream, step).join()
    with torch.cuda.graph(graph, stream=stream):
        output = step()

    def replay():
        graph.replay()
        return output

    return replay


@torch.no_grad()
def main():
    device = ds.current_device()
    side, x = ds.Stream(device), torch.randn(16, 256, device=device)
    shared, routed = make_expert(256, 1024, device), make_expert(256, 1024, device)
    replay = graphed(lambda: both(side, shared, routed, x), device)
    for _ in range(3):
        x.normal_()
        expected = routed(x) + shared(x)
        torch.testing.assert_close(both(side, shared, routed, x), expected)
        torch.testing.assert_close(replay(), expected)
    print(f"same output as the serial version on {device}")


if __name__ == "__main__":
    main()
