# The generator behind `make bindings`. Debian's is too old.

BINDGEN := target/bindgen/bin/bindgen

.PHONY: bindgen
bindgen:
	tools/need libclang-dev
	cargo install --quiet --locked --root target/bindgen bindgen-cli@0.73.2
