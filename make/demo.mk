# `make demo` runs the heat solver on four ranks over each provider.

DEMO_RUN = target/release/tagweave run -n 4
DEMO_SOLVER = target/release/examples/heat

.PHONY: demo
demo:
	tools/need libpmix2 libucx0 libfabric1
	$(BUILD) --bin tagweave --example heat
	$(DEMO_RUN) --mca pml shm $(DEMO_SOLVER)
	$(DEMO_RUN) --mca pml tcp $(DEMO_SOLVER)
	$(DEMO_RUN) --mca pml shm,tcp --nodes 2 $(DEMO_SOLVER)
	$(DEMO_RUN) --mca pml ucx $(DEMO_SOLVER)
	$(DEMO_RUN) --mca pml ofi $(DEMO_SOLVER)
