"""Runs MPI jobs on the component, each with a deadline, in a network that has only loopback."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

Settings = Mapping[str, str]
Test = tuple[str, Callable[[], object]]

PROVIDERS: dict[str, Settings] = {
    "shm": {"pml_tagweave_pml": "shm"},
    "tcp": {"pml_tagweave_pml": "tcp"},
    "ucx": {"pml_tagweave_pml": "ucx"},
    "ofi": {"pml_tagweave_pml": "ofi", "mtl_ofi_provider_include": "tcp"},
}
COUNTERS = re.compile(r"\[tagweave \d+\] counters of (\S+): sent (\d+) .*?received (\d+)")
ISOLATE = 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && exec "$@"'


class Failure(Exception):
    """A job did not do what a test expects."""


@dataclass(frozen=True)
class Result:
    """How a job ended, and what all its ranks printed."""

    status: int
    output: str

    def expect(self, holds: object, what: str) -> "Result":
        if not holds:
            raise Failure(f"expected {what}; the status was {self.status}, after:\n{self.output}")
        return self

    def succeeded(self) -> "Result":
        return self.expect(self.status == 0, "success")

    def says(self, pattern: str) -> "Result":
        return self.expect(re.search(pattern, self.output), f"the words `{pattern}`")

    def carried_by(self, provider: str, ranks: int) -> "Result":
        """Every rank's counters show messages through `provider`, in both directions."""
        counters = COUNTERS.findall(self.output)
        busy = [name == provider and int(sent) and int(got) for name, sent, got in counters]
        return self.expect(len(busy) >= ranks and all(busy), f"{ranks} ranks busy on {provider}")


class OpenMpi:
    """An installation of Open MPI, and the folder of the component to load into it."""

    def __init__(self, mpicc: str, component: Path) -> None:
        self.mpicc = Path(shutil.which(mpicc) or mpicc)
        self.tools = self.mpicc.parent
        info = str(self.tools / "ompi_info")
        self.is_5 = "Open MPI v5" in subprocess.check_output([info, "--version"], text=True)
        # The component lies where `make install-plugin` puts it, in a home of its own.
        self.home = tempfile.TemporaryDirectory()
        self.components = Path(self.home.name, ".openmpi/components")
        self.components.mkdir(parents=True)
        shutil.copy(component / "mca_pml_tagweave.so", self.components)

    def environment(self, settings: Settings) -> dict[str, str]:
        everything = {"pml": "tagweave", "pml_tagweave_pml_base_counters": "1", **settings}
        return {
            **os.environ,
            "HOME": self.home.name,
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_CC": os.environ.get("CC", "cc"),
            "OPENBLAS_NUM_THREADS": "1",
            "UCX_TLS": "sm,self",
            **{f"OMPI_MCA_{name}": value for name, value in everything.items() if value},
        }

    def compile(self, sources: Iterable[Path], program: Path, *more: str) -> None:
        options = ["-O1", "-g", "-Wall", "-Wextra", "-D_GNU_SOURCE", "-pthread", *more]
        options.append(f"-Wl,-rpath,{self.tools}/../lib")
        command = [str(self.mpicc), *options, *map(str, sources), "-o", str(program)]
        subprocess.run(command, env=self.environment({}), check=True)

    def run(
        self,
        ranks: int,
        command: Sequence[str | Path],
        settings: Settings,
        seconds: int = 90,
        folder: Path | None = None,
    ) -> Result:
        """`command` may start with options of mpirun. An empty setting is left unset."""
        # The end of a process namespace takes every process of the job with it.
        namespaces = ["--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
        if os.geteuid() != 0:
            namespaces.append("--map-root-user")
        launch = ["unshare", *namespaces, "sh", "-c", ISOLATE, "-", "timeout", "-k2", str(seconds)]
        mpirun = [str(self.tools / "mpirun"), "--oversubscribe", "-n", str(ranks)]
        with tempfile.TemporaryDirectory() as scratch:
            environment = {**self.environment(settings), "TMPDIR": scratch}
            result = capture([*launch, *mpirun, *command], environment, folder or Path(scratch))
        return result.expect(result.status != 124, f"an end within {seconds} seconds")


def capture(command: Sequence[str | Path], environment: Settings, folder: Path) -> Result:
    done = subprocess.run(
        command,
        env=environment,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    return Result(done.returncode, done.stdout.decode(errors="replace"))


def run_tests(tests: Iterable[Test], patterns: Sequence[str]) -> None:
    """Runs the tests whose names match all `patterns`, and exits."""
    passed = failed = 0
    for name, test in tests:
        if not all(re.search(pattern, name) for pattern in patterns):
            continue
        start = time.monotonic()
        try:
            test()
            passed += 1
            print(f"ok      {name} ({time.monotonic() - start:.1f} s)", flush=True)
        except Failure as why:
            failed += 1
            print(f"FAILED  {name}: {why}", flush=True)
    print(f"{passed} passed, {failed} failed")
    sys.exit(0 if passed and not failed else 1)
