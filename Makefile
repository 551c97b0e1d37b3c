# `make` builds the command and the examples. `make demo` and `make test` install what they lack.

CONDA_OMPI5 = $$(tools/conda-env ompi5 openmpi=5.0 ucx libfabric)

.PHONY: all
all:
	cargo build --release -p tagweave-cli -p tagweave --bins --examples

include $(sort $(wildcard make/*.mk))
