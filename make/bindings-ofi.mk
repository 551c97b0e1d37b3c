# Remakes sys/libfabric-sys from the headers of libfabric 1.17, whose ABI later versions keep.
# Most calls are inline functions over tables, so only types and constants are generated.

OFI_TYPES := fi_info|fid_(fabric|domain|ep|av|cq|mr)|fi_ops_(cm|tagged|mr)|fi_context2
OFI_TYPES := $(OFI_TYPES)|fi_cq_(tagged|err)_entry
OFI_CONSTANTS := TAGGED|SEND|RECV|TRANSMIT|DIRECTED_RECV|PEEK|CLAIM|COMPLETION|REMOTE_CQ_DATA
OFI_CONSTANTS := $(OFI_CONSTANTS)|CONTEXT2?|ORDER_SAS|ENABLE|SOCKADDR(_IN6?)?
OFI_CONSTANTS := $(OFI_CONSTANTS)|MR_(LOCAL|VIRT_ADDR|ALLOCATED|PROV_KEY|ENDPOINT)
OFI_CONSTANTS := $(OFI_CONSTANTS)|E(AGAIN|AVAIL|CANCELED|INVAL|NODATA|NOMEM|NOMSG|TOOSMALL|TRUNC)
OFI_OPAQUE := fid_(nic|mc|cntr|eq|pep|poll|stx|wait|av_set)|fi_ops_(msg|rma|atomic|collective)
OFI_OPAQUE := $(OFI_OPAQUE)|fi_(cntr|eq|poll|wait|av_set|atomic|collective|mr)_attr

.PHONY: bindings
bindings:: bindgen
	tools/need libfabric-dev pkg-config
	$(BINDGEN) "$$(pkg-config --variable=includedir libfabric)/rdma/fi_tagged.h" \
	    --output sys/libfabric-sys/src/bindings.rs --rust-edition 2024 --rust-target 1.85 \
	    --with-derive-default --no-doc-comments --no-layout-tests --no-prepend-enum-name \
	    --allowlist-type '$(OFI_TYPES)' --allowlist-var 'FI_($(OFI_CONSTANTS))' \
	    --opaque-type '$(OFI_OPAQUE)' \
	    -- $$(pkg-config --cflags libfabric) -include rdma/fi_cm.h -include rdma/fi_errno.h
	rustfmt --edition 2024 sys/libfabric-sys/src/bindings.rs
