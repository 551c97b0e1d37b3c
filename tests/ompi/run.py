"""Tests the Open MPI component with the C programs beside this file."""

import argparse
import subprocess
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from jobs import PROVIDERS, OpenMpi, Result, Settings, Test, capture, run_tests

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
DEATHS = ("death_in_receive", "death_in_wait", "death_in_send")


class Suite:
    """The tests for one Open MPI."""

    def __init__(self, mpi: OpenMpi) -> None:
        self.mpi = mpi
        self.program = Path(mpi.home.name, "cases")
        mpi.compile(sorted(HERE.glob("*.c")), self.program)

    def tests(self) -> Iterator[Test]:
        suites = {"core": 3, "windows": 3, "threads": 2, "spawn": 1, "idle": 2}
        suites |= {"sessions": 3, "session_endings": 2} if self.mpi.is_5 else {"huge": 2}
        for number, provider in enumerate(PROVIDERS):
            for suite, ranks in suites.items():
                yield f"{provider} {suite}", partial(self.passes, provider, suite, ranks, {})
            death = DEATHS[number % len(DEATHS)]
            yield f"{provider} {death}", partial(self.aborts, provider, death)
            if self.mpi.is_5:
                yield f"{provider} gpu", partial(self.copies_device_memory, provider)
                yield f"{provider} recovery", partial(self.recovers, provider)
            else:
                callbacks = partial(self.passes, provider, "windows", 3, {"osc": "pt2pt"})
                yield f"{provider} windows on callbacks", callbacks
        narrow = {"mtl_ofi_provider_include": "shm", "pml_tagweave_mtl_ofi_tag_mode": "ofi_tag_2"}
        if not self.mpi.is_5:
            yield "the kit on two hosts", self.kit_runs_on_two_hosts
            yield "ofi tags", partial(self.passes, "ofi", "tags", 2, narrow)
        for test in (
            self.parameters_are_listed,
            self.it_is_used_only_when_asked_for,
            self.stock_parameters_apply_unless_ours_are_set,
            self.a_wrong_parameter_is_explained,
            self.ranks_with_different_providers_are_refused,
        ):
            yield test.__name__, test

    def launch(self, suite: str, ranks: int, settings: Settings, *options: str) -> Result:
        return self.mpi.run(ranks, [*options, self.program, suite], settings)

    def passes(self, provider: str, suite: str, ranks: int, settings: Settings) -> None:
        result = self.launch(suite, ranks, {**PROVIDERS[provider], **settings}).succeeded()
        result.says(f"rank {ranks - 1} passed").carried_by(provider, ranks)

    def aborts(self, provider: str, suite: str) -> None:
        # Otherwise the launcher would end the job before the component has to.
        lenient = ["--runtime-options", "recoverable"] if self.mpi.is_5 else ["--enable-recovery"]
        result = self.launch(suite, 2, PROVIDERS[provider], *lenient)
        result.says(r"\[tagweave 0\] error: rank 1 .*aborting the job")
        result.expect("passed" not in result.output, "no rank to go on")

    def recovers(self, provider: str) -> None:
        # The option also selects ob1, unless the command line says otherwise.
        options = ["--with-ft", "ulfm", "--mca", "pml", "tagweave"]
        # The launcher's last fence sometimes waits for the dead rank, with any PML.
        options += ["--mca", "async_mpi_finalize", "1"]
        result = self.launch("recovery", 3, PROVIDERS[provider], *options)
        result.says("rank 0 passed").says("rank 2 passed").carried_by(provider, 2)

    def copies_device_memory(self, provider: str) -> None:
        headers = subprocess.check_output([ROOT / "ompi/headers", "debian13"], text=True)
        gpu = self.mpi.components / "mca_accelerator_simulated.so"
        self.mpi.compile([HERE / "gpu/accelerator.c"], gpu, "-shared", "-fPIC", *headers.split())
        try:
            self.passes(provider, "gpu", 2, {"btl": "self"})
        finally:
            gpu.unlink()

    def kit_runs_on_two_hosts(self) -> None:
        pairs, hosts = self.program.with_name("pairs"), HERE.parent / "launchers"
        self.mpi.compile([ROOT / "ompi/kit/pairs.c"], pairs)
        command: list[str | Path] = [hosts / "cluster", "timeout", "-k2", "90"]
        command += [ROOT / "ompi/kit/compare", self.mpi.tools / "mpirun", "--bind-to", "none"]
        command += ["--mca", "plm_rsh_agent", hosts / "agent", "--mca", "mpi_yield_when_idle", "1"]
        command += ["--host", "alpha:2,beta:1", pairs, "0.01"]
        result = capture(command, self.mpi.environment({"pml": ""}), pairs.parent).succeeded()
        result.says("tagweave on shm,tcp").says(r"alpha:0-beta:2 +[\d.]+ / [\d.]+")

    def brief(self, settings: Settings, *options: str) -> Result:
        return self.launch("persistent_requests_start_again_and_again", 2, settings, *options)

    def parameters_are_listed(self) -> None:
        command = [str(self.mpi.tools / "ompi_info"), "--param", "pml", "tagweave", "--parsable"]
        listing = subprocess.check_output(command, env=self.mpi.environment({}), text=True)
        Result(0, listing).says("pml_tagweave_pml_base_spin:value:2ms").says("pml_tcp_if_include")

    def it_is_used_only_when_asked_for(self) -> None:
        result = self.brief({"pml": ""}).succeeded()
        result.expect("tagweave" not in result.output, "no word from tagweave")
        self.brief({}).succeeded().says("counters of")

    def stock_parameters_apply_unless_ours_are_set(self) -> None:
        for provider, stock, own, usable in (
            ("tcp", "btl_tcp_if_include", "pml_tcp_if_include", "lo"),
            ("ofi", "mtl_ofi_provider_include", "mtl_ofi_provider_include", "tcp"),
        ):
            settings = {"pml_tagweave_pml": provider, "btl": "self", stock: "absent0"}
            result = self.brief(settings).says(r"\[tagweave \d\] error:(?s:.*)absent0")
            result.expect(result.status != 0, "a failure")
            settings[f"pml_tagweave_{own}"] = usable
            self.brief(settings).succeeded().carried_by(provider, 2)

    def a_wrong_parameter_is_explained(self) -> None:
        self.brief({"pml_tagweave_pml_base_spin": "soon"}).says("cannot be `soon`")
        self.brief({"pml_tagweave_pml_base_spni": "1"}).says("the nearest is `pml_base_spin`")
        self.brief({"pml_base_spin": "1"}).succeeded().says("set `pml_tagweave_pml_base_spin`")

    def ranks_with_different_providers_are_refused(self) -> None:
        other: Sequence[str | Path] = ["env", "OMPI_MCA_pml_tagweave_pml=tcp", self.program, "idle"]
        result = self.mpi.run(1, [self.program, "idle", ":", "-n", "1", *other], PROVIDERS["shm"])
        result.says("process 0 uses shm .* and this process tcp")

    def another_series_is_refused(self) -> None:
        self.brief({}).says("built for Open MPI v.*make plugin")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mpicc", help="the compiler of the Open MPI to test on")
    parser.add_argument("component", type=Path, help="the folder of the component for it")
    parser.add_argument("patterns", nargs="*", help="run only the tests whose names match")
    parser.add_argument("--other", nargs=2, help="the same two for the other series of Open MPI")
    arguments = parser.parse_intermixed_args()

    def suite(mpicc: str, component: Path) -> Suite:
        return Suite(OpenMpi(mpicc, component))

    tests = list(suite(arguments.mpicc, arguments.component).tests())
    if arguments.other:

        def both_ways() -> None:
            suite(arguments.mpicc, Path(arguments.other[1])).another_series_is_refused()
            suite(arguments.other[0], arguments.component).another_series_is_refused()

        tests.append(("another_series_is_refused", both_ways))
    run_tests(tests, arguments.patterns)


if __name__ == "__main__":
    main()
