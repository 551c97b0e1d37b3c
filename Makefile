# `make` builds the command and the examples. `make demo` and `make test` install what they lack.

CONDA_OMPI5 = $$(tools/conda-env ompi5 openmpi=5.0 ucx libfabric)
# One set of packages for every target, so that cargo gives their dependencies one set of features.
PACKAGES := -p tagweave -p tagweave-cli -p tagweave-ompi
BUILD := cargo build --release $(PACKAGES)

.PHONY: all command
all:
	$(BUILD) --bins --examples

command:
	$(BUILD) --bins

include $(sort $(wildcard make/*.mk))
