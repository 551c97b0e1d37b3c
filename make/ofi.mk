# The libfabric provider's own tests and the conformance suite, on the providers that need no hardware.

# Each is provider:matching:tag mode:message limit, and then perhaps :eager limit:registration.
OFI_SETUPS := tcp:auto:ofi_tag_full:1g tcp:auto:ofi_tag_1:4k tcp:auto:ofi_tag_2:1g \
    shm:auto:ofi_tag_1:1g shm:auto:ofi_tag_2:4k \
    'tcp;ofi_rxm:libfabric:ofi_tag_1:1g' 'tcp;ofi_rxm:libfabric:ofi_tag_2:4k' \
    'tcp;ofi_rxm:libfabric:ofi_tag_1:1g:1g:always'
# What 1.17 cannot do, and where its `tcp` is `tcp;ofi_rxm`.
OFI_SETUPS_2 := shm:auto:ofi_tag_full:1g shm:libfabric:ofi_tag_full:1g \
    'tcp;ofi_rxm:auto:ofi_tag_full:1g' 'tcp;ofi_rxm:auto:ofi_tag_1:4k' 'tcp;ofi_rxm:auto:ofi_tag_2:1g' \
    'tcp;ofi_rxm:libfabric:ofi_tag_full:1g' 'tcp;ofi_rxm:libfabric:ofi_tag_full:1g:1g:auto'

# $(1) is the folder of the libfabric to load, or nothing for the system's. $(2) are the setups.
define test_ofi
	export TAGWEAVE_MCA_mtl_ofi_library=$(1); \
	cargo test -q --workspace --test 'ofi_*' && \
	printf '%s\n' $(2) | while IFS=: read -r provider matching tags limit eager registration; do \
	    echo "== $$provider, matching $$matching, $$tags, messages of up to $$limit$${eager:+, whole}"; \
	    target/release/tagweave validate --mca pml ofi --mca mtl_ofi_provider_include "$$provider" \
	        --mca mtl_ofi_matching $$matching --mca mtl_ofi_tag_mode $$tags \
	        --mca mtl_ofi_message_limit $$limit \
	        $${eager:+--mca mtl_ofi_eager_limit $$eager --mca mtl_ofi_registration $$registration} \
	        </dev/null || exit; \
	done
endef

.PHONY: test-ofi test-ofi-conda
test-ofi: command
	tools/need libfabric1
	$(call test_ofi,,$(OFI_SETUPS))

test-ofi-conda: command
	$(call test_ofi,$(CONDA_OMPI5)/lib,$(OFI_SETUPS) $(OFI_SETUPS_2))
