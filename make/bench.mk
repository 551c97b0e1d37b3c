# The benchmarks that docs/performance.md reports.

COMPARE := /usr/bin/python3 -B benches/compare/compare.py
CROWD_WORKLOADS := latency:8 alltoall:8 alltoall:20000 allreduce:8
COLLECTIVES := alltoall:8 alltoall:20000 allreduce:8 allreduce:800000 broadcast:8 broadcast:800000

.PHONY: bench bench-workloads bench-crowds bench-collectives bench-threads bench-programs bench-plots bench-startup bench-instructions bench-layers

bench-workloads: plugin
	tools/need python3 libucx0
	mkdir -p target/bench
	"$$MPICC" -O2 -pthread benches/compare/workloads.c -o target/bench/workloads

bench: bench-workloads
	$(COMPARE) shm
	$(COMPARE) tcp

bench-crowds: bench-workloads
	for ranks in 4 16 64; do $(COMPARE) shm --ranks $$ranks --rounds 3 $(CROWD_WORKLOADS) || exit; done

bench-collectives: all bench-workloads
	tools/need libpmix2
	for ranks in 2 4 16; do $(COMPARE) shm --crate --ranks $$ranks --rounds 3 $(COLLECTIVES) || exit; done

bench-threads: bench-workloads
	OMPI_MPI_THREAD_LEVEL=3 $(COMPARE) shm latency:8 stream:8 halo:1000 threads:8

bench-programs: plugin
	tools/need python3 libucx0 hpcc lammps lammps-examples netpipe-openmpi python3-mpi4py
	/usr/bin/python3 -B benches/compare/programs.py shm

bench-plots: bench-workloads
	tools/need python3-matplotlib
	$(COMPARE) shm --plot docs/shm.svg
	$(COMPARE) tcp --plot docs/tcp.svg

bench-startup: all
	tools/need libpmix2
	for ranks in 2 4 16 64 256; do target/release/tagweave run -n $$ranks target/release/examples/startup || exit; done
	cargo test --test api million_ranks -- --nocapture

bench-instructions:
	tools/need valgrind
	cargo bench -p tagweave-benches --bench instructions

bench-layers:
	cargo bench -p tagweave-benches --bench layers
