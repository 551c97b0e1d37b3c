# The conformance suite over real verbs, in a virtual machine with a Soft-RoCE device.

RDMA_PACKAGES := qemu-system-x86 cpio kmod iproute2 ibverbs-providers libucx0 libfabric1
RDMA_CASES := tests/rdma/cases target/release/tagweave
# One check for each protocol of the two libraries.
RDMA_SHORT := sizes_around_each_power long_message_is_truncated order_holds_between \
    matched_probe_is_not_overtaken members_with_different_cids

.PHONY: test-rdma test-rdma-short
test-rdma: command kit
	tools/need $(RDMA_PACKAGES)
	tests/rdma/machine 900 env WITH_OPEN_MPI=1 $(RDMA_CASES)

test-rdma-short: command
	tools/need $(RDMA_PACKAGES)
	tests/rdma/machine 300 $(RDMA_CASES) $(RDMA_SHORT)
