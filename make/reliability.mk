# The long forms of the tests in cli/tests/faults, and what else docs/reliability.md rests on.

FAULTS = cargo test --workspace --test faults --
SOAK_RUNS ?= 1000
FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?= wire ring handshake address parameters
FUZZ_HOST = $(shell rustc --print host-tuple)
# What libFuzzer needs, all of which stable Rust has.
FUZZ_FLAGS := --cfg fuzzing -Cpasses=sancov-module $(addprefix -Cllvm-args=-sanitizer-coverage-, \
    level=4 inline-8bit-counters pc-table trace-compares)

.PHONY: fault-tools test-faults test-faults-prterun soak floods fuzz test-valgrind

fault-tools:
	tools/need libpmix2 libucx0 libfabric1 openmpi-bin iproute2 nftables

test-faults: fault-tools
	$(FAULTS)

test-faults-prterun: fault-tools
	ompi5=$(CONDA_OMPI5) && PRTERUN=$$ompi5/bin/prterun $(FAULTS) prterun

soak: fault-tools
	SOAK_RUNS=$(SOAK_RUNS) $(FAULTS) --format terse soak_

floods: fault-tools
	FLOOD_BYTES=10000000000 FLOOD_MESSAGES=1000000 \
	    $(FAULTS) --include-ignored --nocapture --test-threads 1 a_flood

# The targets open listening sockets, so they get a network of their own.
fuzz:
	tools/need g++ iproute2
	RUSTFLAGS="$(FUZZ_FLAGS)" cargo build --manifest-path fuzz/Cargo.toml --target $(FUZZ_HOST)
	cd fuzz/target && for target in $(FUZZ_TARGETS); do \
	    mkdir -p corpus/$$target && \
	    unshare --map-root-user --net sh -ec 'PATH=$$PATH:/usr/sbin; ip link set lo up; exec "$$@"' fuzz \
	        $(FUZZ_HOST)/debug/$$target corpus/$$target -max_total_time=$(FUZZ_SECONDS) \
	        -malloc_limit_mb=64 -verbosity=0 -print_final_stats=1 || exit; \
	done

test-valgrind:
	tools/need libpmix2 valgrind
	cargo build -p tagweave-cli --bin tagweave
	for link in shm tcp; do \
	    target/debug/tagweave run -n 3 --mca pml $$link \
	        valgrind --quiet --error-exitcode=1 --fair-sched=yes --leak-check=full \
	        --show-leak-kinds=definite --errors-for-leak-kinds=definite \
	        --suppressions=tests/valgrind.supp \
	        target/debug/tagweave validate --quick || exit; \
	done
