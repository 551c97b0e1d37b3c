# `make test` needs only Debian's packages and crates. `make test-conda` needs micromamba.

SHELL_SCRIPTS = $(shell grep -rlE '^\#!.*sh$$' .ci examples tools ompi tests)
PYTHON_FOLDERS := tests/ompi benches/compare

.PHONY: test test-conda test-crates lint lint-python

# They have built the command anyway, and so share its dependencies.
test test-conda: OMPI_PACKAGES = $(PACKAGES)

test: lint test-crates test-ucx test-ofi test-ompi test-launchers-short test-rdma-short

test-conda: lint-python test-faults-prterun test-elastic-prterun test-ucx-conda test-ofi-conda test-ompi5

lint: lint-c
	tools/need shellcheck
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --workspace --no-deps --lib
	shellcheck $(SHELL_SCRIPTS)

lint-python:
	tools=$$(tools/conda-env python-tools ruff=0.16 mypy=1.20 matplotlib-base=3.11)/bin && \
	    $$tools/ruff check $(PYTHON_FOLDERS) && $$tools/ruff format --check $(PYTHON_FOLDERS) && \
	    $$tools/mypy --strict --cache-dir target/mypy $(PYTHON_FOLDERS)

test-crates:
	tools/need libpmix2 libucx0 libfabric1 openmpi-bin libopenmpi-dev iproute2 bsdutils nftables
	cargo test --workspace
