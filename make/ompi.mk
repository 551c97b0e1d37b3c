# The Open MPI component. One Rust archive serves every Open MPI; only the C bridge is built for each.

MPICC ?= mpicc
OMPI_PROFILE ?= release
OMPI_PACKAGES ?= -p tagweave-ompi
COMPONENT_FOLDER ?= $(HOME)/.openmpi/components
export MPICC OMPI_SOURCE COMPONENT_FOLDER

OMPI_ARCHIVE = $(or $(CARGO_TARGET_DIR),target)/$(OMPI_PROFILE:dev=debug)/libtagweave_ompi.a
OMPI_CFLAGS = -std=gnu11 -O2 -g -DNDEBUG -Wall -Wextra $(if $(filter x86_64,$(shell uname -m)),-mcx16)
OMPI_HEADERS = $(if $(OMPI_SOURCE),source "$$OMPI_SOURCE" target/ompi-source,installed)

# $(call link-component,FOLDER,MPICC,arguments of ompi/headers). Threads and thread-local values
# may outlive Open MPI's dlclose, hence nodelete. A running job keeps the file that it has mapped.
define link-component
mkdir -p $1
headers=$$(ompi/headers $3) && $(CC) $(OMPI_CFLAGS) $$headers -flto -fPIC -fvisibility=hidden -shared \
    ompi/c/*.c $(OMPI_ARCHIVE) -o $1/component.new \
    -Wl,--version-script=ompi/c/exports.map,--gc-sections,-z,nodelete,-z,lazy \
    $$(printf -- '-L%s ' $$($2 --showme:libdirs)) -lmpi -lpthread -ldl -lm
mv $1/component.new $1/mca_pml_tagweave.so
endef

.PHONY: ompi-archive open-mpi plugin plugin-ompi5 install-plugin kit test-ompi test-ompi5 test-apps lint-c

ompi-archive:
	cargo build --profile $(OMPI_PROFILE) $(OMPI_PACKAGES) --lib

# A site's own Open MPI is left alone.
open-mpi:
	@command -v "$$MPICC" >/dev/null || tools/need openmpi-bin libopenmpi-dev pkg-config

plugin: ompi-archive open-mpi
	$(call link-component,target/ompi,"$$MPICC",$(OMPI_HEADERS))

plugin-ompi5: ompi-archive
	$(call link-component,target/ompi5,"$(CONDA_OMPI5)/bin/mpicc",debian13)

install-plugin: plugin
	install -D --target-directory "$$COMPONENT_FOLDER" target/ompi/mca_pml_tagweave.so
	@echo "installed; run programs with: mpirun --mca pml tagweave PROGRAM"

kit: plugin
	mkdir -p target/kit
	"$$MPICC" -O2 -Wall -Wextra ompi/kit/pairs.c -o target/kit/pairs

# ONLY is a pattern for the names of the tests to run.
test-ompi: plugin
	tools/need python3 iproute2 libucx0 libfabric1
	python3 -B tests/ompi/run.py "$$MPICC" target/ompi $${ONLY:+"$$ONLY"}

test-ompi5: plugin plugin-ompi5
	tools/need python3 iproute2
	python3 -B tests/ompi/run.py "$(CONDA_OMPI5)/bin/mpicc" target/ompi5 $${ONLY:+"$$ONLY"} \
	    --other "$$MPICC" target/ompi

lint-c: open-mpi
	tools/need clang-format clang-tidy
	clang-format --dry-run --Werror ompi/c/*.[ch] tests/ompi/*.[ch] tests/ompi/gpu/* ompi/kit/*.c \
	    benches/compare/*.c
	headers=$$(ompi/headers installed) && \
	    clang-tidy --quiet ompi/c/*.c tests/ompi/*.c ompi/kit/*.c -- $(OMPI_CFLAGS) -D_GNU_SOURCE $$headers
	headers=$$(ompi/headers debian13) && \
	    clang-tidy --quiet ompi/c/*.c tests/ompi/sessions.c tests/ompi/deaths.c tests/ompi/gpu/*.c \
	    -- $(OMPI_CFLAGS) -D_Float16=short $$headers

test-apps: plugin target/mpi4py
	tools/need python3 iproute2 libucx0 libfabric1 python3-mpi4py python3-numpy hpcc lammps \
	    lammps-examples netpipe-openmpi scalapack-mpi-test
	python3 -B tests/ompi/apps.py target/ompi target/mpi4py $${ONLY:+"$$ONLY"}

# mpi4py's tests are only in its source.
target/mpi4py:
	rm -rf $@.new && mkdir -p $@.new
	cd $@.new && . /etc/os-release && ../../tools/debian-get "$$VERSION_CODENAME" source --download-only mpi4py
	tar --extract --file $@.new/mpi4py_*.orig.tar.*z --directory $@.new --strip-components 1
	mv $@.new $@
