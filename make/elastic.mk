# Jobs that grow, shrink and heal. docs/elastic.md is their manual.

ELASTIC = cargo test --workspace --test elastic --
EXAMPLES := target/release/examples
CHANGES ?= 200

.PHONY: demo-elastic test-elastic-prterun churn bench-elastic

demo-elastic:
	tools/need libpmix2
	$(BUILD) --bin tagweave --example elastic_heat --example monitor
	examples/demo-elastic target/release/tagweave $(EXAMPLES)/elastic_heat $(EXAMPLES)/monitor

test-elastic-prterun: fault-tools
	ompi5=$(CONDA_OMPI5) && PRTERUN=$$ompi5/bin/prterun $(ELASTIC) prterun

churn: fault-tools
	CHANGES=$(CHANGES) $(ELASTIC) --nocapture --test-threads 1 churn

# The newcomers that it kills make the job's status 137.
bench-elastic:
	tools/need libpmix2 libucx0 libfabric1
	$(BUILD) --bin tagweave --example changes
	for provider in shm tcp ucx ofi; do \
	    target/release/tagweave run --elastic -n 3 --mca pml $$provider $(EXAMPLES)/changes 20 2>&1 | \
	        grep median || exit; \
	done
