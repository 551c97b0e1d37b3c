"""Times other people's programs on two ranks, under Open MPI's own PMLs and under tagweave."""

import argparse
import re
import tempfile
from pathlib import Path
from statistics import geometric_mean

from compare import PATHS, launch, measure, print_table

STEPS = 3000
LAPS = 10_000


def figure(pattern: str, text: str) -> float:
    """The number that follows a pattern."""
    match = re.search(rf"{pattern}([\d.e+-]+)", text)
    if match is None:
        raise ValueError(f"no {pattern} in:\n{text}")
    return float(match[1])


def hpcc(options: str, folder: Path) -> dict[str, float]:
    text = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt").read_text()
    (folder / "hpccinf.txt").write_text(re.sub(r"(?m)^2(?= +Ps)", "1", text))
    launch(options, 2, ["hpcc"], folder)
    report = (folder / "hpccoutf.txt").read_text()
    return {
        "hpcc ring, 8 bytes": figure("RandomlyOrderedRingLatency_usec=", report),
        "hpcc ring, a MB": 1e3 / figure("RandomlyOrderedRingBandwidth_GBytes=", report),
        "hpcc 1,000 updates": 1 / figure("MPIRandomAccess_GUPs=", report),
    }


def lammps(options: str, folder: Path) -> dict[str, float]:
    """The melt example, cut down to 256 atoms."""
    text = Path("/usr/share/lammps/examples/melt/in.melt").read_text()
    small = re.sub(r"(?m)^run.*", f"run {STEPS}", text.replace("0 10", "0 4"))
    (folder / "in.melt").write_text(small)
    output = launch(options, 2, ["lmp", "-in", "in.melt"], folder)
    return {"lammps, a step": 1e6 * figure("Loop time of ", output) / STEPS}


def netpipe(options: str, folder: Path) -> dict[str, float]:
    """The geometric mean of its curve up to 4 MiB."""
    launch(options, 2, ["NPopenmpi", "-n", "100", "-p", "0", "-u", "4194304"], folder)
    rows = (line.split() for line in (folder / "np.out").read_text().splitlines())
    # Its third column has too few digits. The second is in mebibits a second.
    return {"netpipe": geometric_mean(8e6 * int(row[0]) / 2**20 / float(row[1]) for row in rows)}


def mpi4py(options: str, folder: Path) -> dict[str, float]:
    bench = ["/usr/bin/python3", "-m", "mpi4py.bench", "ringtest", "-s", "100", "-n", "1000"]
    output = launch(options, 2, [*bench, "-l", str(LAPS)], folder)
    return {"mpi4py, a lap": 1e6 * figure("loops = ", output) / LAPS}


def time_programs(options: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        programs = (hpcc, lammps, netpipe, mpi4py)
        return {row: time for run in programs for row, time in run(options, Path(folder)).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", choices=PATHS)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print_table(arguments.path, measure(arguments.path, time_programs, arguments.rounds))


if __name__ == "__main__":
    main()
