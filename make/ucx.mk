# The UCX provider's own tests and the conformance suite, over shared memory and over TCP.

UCX_TRANSPORTS := sm,self tcp,self

# $(1) is the folder of the UCX to load, or nothing for the system's.
define test_ucx
	for transports in $(UCX_TRANSPORTS); do \
	    echo "== UCX_TLS=$$transports"; \
	    export UCX_TLS=$$transports UCX_NET_DEVICES=lo TAGWEAVE_MCA_pml_ucx_library=$(1); \
	    cargo test -q --workspace --test 'ucx_*' && \
	    target/release/tagweave validate --mca pml ucx || exit; \
	done
endef

.PHONY: test-ucx test-ucx-conda
test-ucx: command
	tools/need libucx0
	$(call test_ucx,)

test-ucx-conda: command
	$(call test_ucx,$(CONDA_OMPI5)/lib)
