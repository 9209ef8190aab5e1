"""Regenerates the manual's figures: `python -m benchmarks [name ...]`. Each gets a new process."""

import subprocess
import sys

import torch

ANYWHERE = {
    "copies_cpu": ["-m", "benchmarks.copies_cpu"],
    "survey_cpu": ["-m", "benchmarks.survey", "cpu"],
}
ON_A_GPU = {
    **{name: ["-m", f"benchmarks.{name}"] for name in ("calls", "survey", "footprint", "programs")},
    "demo": ["-m", "devstreams", "demo"],
    **{name: ["-m", f"benchmarks.{name}"] for name in ("kernels", "boxed", "races", "nests")},
    "copies": ["-m", "benchmarks.copies", "--seed", "37", "--save", "docs/copies.json"],
    "copies_plot": ["-m", "benchmarks.copies_plot", "docs/copies.json", "docs/copies.png"],
}
SIMULATED = {"npu_calls": ["python", "-m", "benchmarks.npu_calls"]}


def main(names):
    commands = {name: [sys.executable, *rest] for name, rest in (ON_A_GPU | ANYWHERE).items()}
    commands |= {name: ["tests/runtimes/cann/run", *rest] for name, rest in SIMULATED.items()}
    if unknown := [name for name in names if name not in commands]:
        return f"there is no benchmark {unknown[0]!r}: choose from {', '.join(commands)}"
    failed = []
    for name in names or commands:
        print(f"\n## {name}\n", flush=True)
        if name in ON_A_GPU and not torch.cuda.is_available():
            print("Skipped: it needs a GPU.")
        elif subprocess.run(commands[name]).returncode:
            failed.append(name)
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
