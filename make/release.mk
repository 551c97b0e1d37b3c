# Installing and releasing. docs/install.md is their manual.

PREFIX ?= /usr/local
# Under sudo, root has no cargo of the user's and must leave no files in the checkout.
UNDER_SUDO = $(and $(SUDO_USER),$(filter 0,$(shell id -u)))
CONDA_GLIBC = $$(tools/conda-env glibc-2.28 sysroot_linux-64=2.28 gcc_impl_linux-64)
CONDA_AARCH64 = $$(tools/conda-env rust-aarch64 rust=1.94 rust-std-aarch64-unknown-linux-gnu=1.94)

.PHONY: install dist test-release test-aarch64

install:
	$(if $(UNDER_SUDO),,$(BUILD) --bin tagweave)
	tools/install-command "$(or $(CARGO_TARGET_DIR),target)/release/tagweave" \
	    "$(DESTDIR)$(patsubst ~/%,$(HOME)/%,$(PREFIX))"

dist:
	tools/need git binutils
	glibc=$(CONDA_GLIBC) && tools/dist "$$glibc" target/dist

test-release: dist
	tools/need libpmix2 man-db zsh
	glibc=$(CONDA_GLIBC) && tests/release/archives "$$glibc" target/dist
	tests/release/cargo

test-aarch64:
	tools/need gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
	rust=$(CONDA_AARCH64) && PATH=$$rust/bin:$$PATH tests/release/aarch64
