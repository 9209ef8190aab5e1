"""`python -m devstreams info` and `python -m devstreams demo`."""

import argparse
import sys

import torch

import devstreams as ds
from devstreams import _demo
from devstreams._core import private, registry


def info() -> int:
    """Prints what is usable here, and why the rest is not."""
    print(f"devstreams {ds.__version__}, torch {torch.__version__}")
    for name in registry.known_backends():
        backend = registry.probe(name)
        if isinstance(backend, str):
            print(f"{name}: unavailable: {backend}")
            continue
        print(f"{name}: available")
        for index, device in backend.devices.items():
            least, greatest = backend.device_priorities(index)
            print(f"  {device}: {backend.device_name(index)}, priorities {least} to {greatest}")
    for path, consequence in private.missing.items():
        print(f"torch has no {path}, so {consequence}")
    print(f"default: {ds.get_backend().name}")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m devstreams")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list the backends, and why any cannot be used")
    demo = commands.add_parser("demo", help="stream a model's weights while it computes")
    demo.add_argument("--device", help="such as cuda:1 or cpu; by default the best one here")
    demo.add_argument("--width", type=int, help="of each square layer; 4096, or 1024 on the CPU")
    options = parser.parse_args()
    if options.command == "demo" and options.width is not None and options.width < 1:
        parser.error(f"--width must be positive, not {options.width}")
    try:
        return info() if options.command == "info" else _demo.run(options.device, options.width)
    except (ValueError, ds.BackendUnavailableError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
