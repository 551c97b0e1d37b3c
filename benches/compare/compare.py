"""Times workloads.c under Open MPI's own PMLs and under tagweave, in turns, and prints the ratios."""

import argparse
import os
import subprocess
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

PROGRAM = "target/bench/workloads"
CRATE = ["target/release/tagweave", "run"]
COLLECTIVES = "target/release/examples/collectives"
COMPONENT = Path("target/ompi").resolve()
TAGWEAVE = "--mca pml tagweave --mca pml_tagweave_pml"
UCX = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_NET_DEVICES=lo -x"
PATHS = {
    "shm": {
        "ob1": "--mca pml ob1 --mca btl self,vader",
        "ucx": f"{UCX} UCX_TLS=sm,self",
        "tagweave": f"{TAGWEAVE} shm",
    },
    "tcp": {
        "ob1": "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo",
        "ucx": f"{UCX} UCX_TLS=tcp,self",
        "tagweave": f"{TAGWEAVE} tcp",
    },
}
SIZES = [4**power for power in range(14)]
CURVES = {"latency": SIZES, "stream": SIZES}
MIXED = {
    "latency": [8, 100, 5000, 70_001, 1_500_000],
    "unaligned": [3001, 300_001],
    "cold": [2000, 200_000],
    "synchronous": [8, 20_000],
    "probed": [8, 20_000],
    "strided": [800, 800_000],
    "stream": [8, 500, 50_000],
    "persistent": [8],
    "halo": [1000, 100_000],
    "overlap": [100_000, 4_000_000],
    "reversed": [1000],
    "wildcards": [1000],
    "allreduce": [8],
}

Times = dict[str, dict[str, float]]


def launch(options: str, ranks: int, program: Sequence[str], folder: Path) -> str:
    """What a job prints."""
    stock = subprocess.check_output(["ompi_info", "--path", "pkglibdir", "--parsable"], text=True)
    environment = os.environ | {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_mca_base_component_path": f"{COMPONENT}:{stock.strip().split(':')[2]}",
    }
    command = ["mpirun", "--timeout", "120", "--oversubscribe", "-n", str(ranks), *options.split()]
    return subprocess.check_output(
        [*command, *program], env=environment, cwd=folder, text=True, stderr=subprocess.STDOUT
    )


def time_workloads(ranks: int, workloads: list[str], crate: bool, options: str) -> dict[str, float]:
    """The microseconds that each workload took. With `crate`, tagweave's turn is the crate's."""
    if crate and options.startswith(TAGWEAVE):
        job = ["-n", str(ranks), "--mca", "pml", options.split()[-1], COLLECTIVES, *workloads]
        output = subprocess.check_output([*CRATE, *job], text=True, timeout=120)
    else:
        output = launch(options, ranks, [PROGRAM, *workloads], Path.cwd())
    rows = (line.split() for line in output.splitlines())
    return {row[0]: float(row[1]) for row in rows if row[2:] == ["us"]}


def measure(path: str, run: Callable[[str], dict[str, float]], rounds: int) -> Times:
    """The median over the rounds, by row and contender. `run` takes a contender's options."""
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for name, options in PATHS[path].items():
            for row, time in run(options).items():
                samples[row][name].append(time)
    return {row: {name: median(own) for name, own in each.items()} for row, each in samples.items()}


def print_table(path: str, times: Times) -> None:
    peers = [name for name in PATHS[path] if name != "tagweave"]
    print(
        f"{path + ', us each':22}"
        + "".join(f"{name:>11}" for name in PATHS[path])
        + "  over the best"
    )
    for workload, row in times.items():
        ratio = min(row[name] for name in peers) / row["tagweave"]
        print(
            f"{workload:22}" + "".join(f"{time:11.3f}" for time in row.values()) + f"{ratio:15.2f}"
        )
    for name in peers:
        mean = geometric_mean(row[name] / row["tagweave"] for row in times.values())
        print(f"geometric mean over {name}: {mean:.2f}")


def plot(path: str, times: Times, file: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for name in PATHS[path]:
        label = name if name == "tagweave" else f"Open MPI's {name}"
        left.loglog(SIZES, [times[f"latency:{size}"][name] for size in SIZES], ".-", label=label)
        right.semilogx(SIZES, [size / times[f"stream:{size}"][name] / 1e3 for size in SIZES], ".-")
    left.set(title=f"Latency on {path}", xlabel="bytes", ylabel="microseconds, one way")
    right.set(title=f"Bandwidth on {path}", xlabel="bytes", ylabel="GB/s")
    left.legend()
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", choices=PATHS)
    parser.add_argument("workloads", nargs="*", metavar="NAME:ARGUMENT")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--crate", action="store_true", help="time the crate's own collectives")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE.svg", help="time every size, and draw it"
    )
    arguments = parser.parse_intermixed_args()
    standard = CURVES if arguments.plot else MIXED
    workloads = [f"{name}:{size}" for name, sizes in standard.items() for size in sizes]
    if arguments.workloads and not arguments.plot:
        workloads = arguments.workloads
    run = partial(time_workloads, arguments.ranks, workloads, arguments.crate)
    times = measure(arguments.path, run, arguments.rounds)
    print_table(arguments.path, times)
    if arguments.plot:
        plot(arguments.path, times, arguments.plot)


if __name__ == "__main__":
    main()
