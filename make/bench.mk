# The benchmarks that docs/performance.md reports.

COMPARE := /usr/bin/python3 -B benches/compare/compare.py

.PHONY: bench bench-programs bench-plots bench-startup bench-instructions bench-layers

bench-programs: plugin
	tools/need python3 libucx0
	mkdir -p target/bench
	"$$MPICC" -O2 benches/compare/workloads.c -o target/bench/workloads

bench: bench-programs
	$(COMPARE) shm
	$(COMPARE) tcp

bench-plots: bench-programs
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
