/* An accelerator component for Open MPI 5 that knows the simulated GPU's memory. */
#include "opal_config.h"

#include "opal/constants.h"
#include "opal/mca/accelerator/accelerator.h"

#include "memory.h"

#include <string.h>

static int check_address(const void *address, int *device, uint64_t *flags) {
    *device = 0;
    *flags = 0;
    return backing_of(address) != address;
}

static int copy(int to_device, int from_device, void *to, const void *from, size_t len,
                opal_accelerator_transfer_type_t type) {
    (void)to_device, (void)from_device, (void)type;
    memmove(backing_of(to), backing_of(from), len);
    return OPAL_SUCCESS;
}

static opal_accelerator_base_module_t *open_module(void) {
    static opal_accelerator_base_module_t module = {
        .check_addr = check_address, .mem_copy = copy, .mem_move = copy};
    return &module;
}

static void close_module(opal_accelerator_base_module_t *module) {
    (void)module;
}

opal_accelerator_base_component_t mca_accelerator_simulated_component = {
    .base_version = {OPAL_ACCELERATOR_BASE_VERSION_1_0_0, .mca_component_name = "simulated"},
    .accelerator_init = open_module,
    .accelerator_finalize = close_module,
};
