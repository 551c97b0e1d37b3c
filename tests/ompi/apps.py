"""Runs other people's MPI programs on the component, and holds them to their results on ob1."""

import argparse
import re
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

from jobs import PROVIDERS, OpenMpi, Result, Test, run_tests

STOCK = "ob1"
MINUTES = 60
SCALAPACK = {"xdlu": "LU.dat", "xdllt": "LLT.dat", "xdqr": "QR.dat", "xzinv": "INV.dat"}
# Runs mpi4py's suite, and leaves each rank's verdicts in a file of its own.
MPI4PY = 'exec /usr/bin/python3 -B "$@" -v --no-builddir 2>"rank.$OMPI_COMM_WORLD_RANK"'
PASSED = re.compile(r"^\w+ \((\S+)\) \.\.\. ok\n", re.MULTILINE)


class Apps:
    """The programs, as Debian builds them for its Open MPI."""

    def __init__(self, mpi: OpenMpi, mpi4py: Path) -> None:
        self.mpi = mpi
        self.mpi4py_source = mpi4py.resolve()
        self.stock_verdicts = cache(partial(self.mpi4py_passes, STOCK))
        self.stock_melt = cache(partial(self.melt, STOCK))

    def tests(self) -> Iterator[Test]:
        for provider in PROVIDERS:
            for ranks in (1, 2, 3):
                yield f"{provider} mpi4py {ranks}", partial(self.mpi4py, provider, ranks)
            for app in (self.hpcc, self.lammps, self.netpipe, self.scalapack):
                yield f"{provider} {app.__name__}", partial(app, provider)

    def run(
        self,
        provider: str,
        ranks: int,
        command: Sequence[str | Path],
        inputs: dict[str, str],
        outputs: str = "none",
    ) -> Result:
        """Runs in a new folder. The files that match `outputs` count as output."""
        settings = (
            {"pml": STOCK, "btl_tcp_if_include": "lo"} if provider == STOCK else PROVIDERS[provider]
        )
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for file_name, text in inputs.items():
                (folder / file_name).write_text(text)
            result = self.mpi.run(ranks, command, settings, 15 * MINUTES, folder)
            files = [f"{file.name}:\n{file.read_text()}" for file in sorted(folder.glob(outputs))]
        result = Result(result.status, "\n".join([result.output, *files]))
        return result if provider == STOCK else result.carried_by(provider, ranks)

    def mpi4py_passes(self, provider: str, ranks: int) -> tuple[set[tuple[int, str]], Result]:
        command = ["sh", "-c", MPI4PY, "-", f"{self.mpi4py_source}/test/runtests.py"]
        # Open MPI's launcher hangs in these on ob1. The C tests spawn and connect.
        command += ["--exclude", "test_spawn"]
        if ranks == 2:
            # The tests of one-sided calls run only on this component, which refuses threads.
            command = ["--mca", "osc", "pt2pt,sm", *command, "--thread-level", "serialized"]
        result = self.run(provider, ranks, command, {}, "rank.*")
        logs = re.split(r"^rank\.\d+:$", result.output, flags=re.MULTILINE)[1:]
        passed = {(rank, test) for rank, log in enumerate(logs) for test in PASSED.findall(log)}
        return passed, Result(result.status, PASSED.sub("", result.output))

    def mpi4py(self, provider: str, ranks: int) -> None:
        expected, stock = self.stock_verdicts(ranks)
        stock.expect(len(re.findall(r"\nRan \d+ tests", stock.output)) == ranks, "ob1 to finish")
        passed, result = self.mpi4py_passes(provider, ranks)
        result.expect(
            expected and passed >= expected, f"passes of {sorted(expected - passed)[:20]}"
        )
        print(f"        {len(passed)} passes on all ranks, and {len(expected)} on ob1")

    def hpcc(self, provider: str) -> None:
        inputs = {"hpccinf.txt": Path("/usr/share/doc/hpcc/examples/_hpccinf.txt").read_text()}
        result = self.run(provider, 4, ["hpcc"], inputs, "hpccoutf.txt").succeeded()
        result.says("\nSuccess=1\n").says("\nMPIRandomAccess_Errors=0\n").says("PASSED")
        result.expect("FAILED" not in result.output, "no failed check")

    def melt(self, provider: str) -> Result:
        command = ["lmp", "-in", "/usr/share/lammps/examples/melt/in.melt"]
        return self.run(provider, 4, command, {}).succeeded()

    def lammps(self, provider: str) -> None:
        table = re.compile(r"^ *Step +Temp.*?(?=^Loop time)", re.MULTILINE | re.DOTALL)
        expected, result = table.findall(self.stock_melt().output), self.melt(provider)
        result.expect(expected and table.findall(result.output) == expected, f"{expected}")

    def netpipe(self, provider: str) -> None:
        for options in ([], ["-a"], ["-S"]):
            command = ["NPopenmpi", "-i", "-n", "20", "-u", "4194304", *options]
            result = self.run(provider, 2, command, {}).succeeded().says("Integrity check passed")
            result.expect("failed" not in result.output, "no failed check")

    def scalapack(self, provider: str) -> None:
        folder = next(Path("/usr/lib").glob("*/scalapack/openmpi-tests"))
        for program, data in SCALAPACK.items():
            # The condition estimator branches on an unset value, and deadlocks on any MPI.
            text = re.sub(r"(?m)^T(?=.*Cond\. Est)", "F", (folder / data).read_text())
            result = self.run(provider, 4, [folder / program], {data: text}).succeeded()
            result.says(r"[1-9]\d* tests completed and passed").says(
                " 0 tests completed and failed"
            )
            result.expect("FAILED" not in result.output, "no failed check")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("component", type=Path, help="the folder of the component")
    parser.add_argument("mpi4py", type=Path, help="the source of the installed mpi4py")
    parser.add_argument("patterns", nargs="*", help="run only the tests whose names match")
    arguments = parser.parse_args()
    apps = Apps(OpenMpi("mpicc.openmpi", arguments.component), arguments.mpi4py)
    run_tests(apps.tests(), arguments.patterns)


if __name__ == "__main__":
    main()
