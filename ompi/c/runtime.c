/* The services of Open MPI that the Rust side uses: variables, the modex, processes, progress. */
#include "component.h"

#include "ompi/errhandler/errhandler.h"
#include "ompi/mca/pml/base/pml_base_bsend.h"
#include "ompi/win/win.h"
#include "opal/runtime/opal_progress.h"

#if HAS_SESSIONS
#include "opal/mca/pmix/pmix-internal.h"
#else
#include "opal/mca/pmix/pmix.h"
#define PMIX_GLOBAL OPAL_PMIX_GLOBAL
#endif

enum { MOST_PARAMETERS = 128 };

extern mca_pml_base_component_t mca_pml_tagweave_component;

void bridge_declare_parameter(const char *name, const char *preset, const char *help) {
    /* Open MPI keeps a pointer to each value, and declares them again for a later session. */
    static struct { char name[64], *value; } slots[MOST_PARAMETERS];
    for (size_t i = 0; i < MOST_PARAMETERS; i++) {
        if (slots[i].name[0] && strcmp(slots[i].name, name) != 0) continue;
        (void)snprintf(slots[i].name, sizeof slots[i].name, "%s", name);
        slots[i].value = (char *)preset;
        mca_base_component_var_register(&mca_pml_tagweave_component.pmlm_version, name, help,
                                        MCA_BASE_VAR_TYPE_STRING, NULL, 0, 0, OPAL_INFO_LVL_1,
                                        MCA_BASE_VAR_SCOPE_READONLY, (void *)&slots[i].value);
        return;
    }
}

char *bridge_parameter(const char *name) {
    int index;
    char *storage = NULL;
    char **value = NULL;
    mca_base_var_source_t source = MCA_BASE_VAR_SOURCE_DEFAULT;
    /* The variables of a component that is not loaded are unknown until someone declares them. */
    bool borrowed = mca_base_var_find_by_name(name, &index) != OPAL_SUCCESS;
    if (borrowed) {
        index = mca_base_var_register(NULL, NULL, NULL, name, NULL, MCA_BASE_VAR_TYPE_STRING, NULL,
                                      0, 0, OPAL_INFO_LVL_9, MCA_BASE_VAR_SCOPE_READONLY,
                                      (void *)&storage);
    }
    mca_base_var_get_value(index, (void *)&value, &source, NULL);
    char *copy = NULL;
    if (value && source != MCA_BASE_VAR_SOURCE_DEFAULT) copy = strdup(*value ? *value : "");
    if (borrowed) mca_base_var_deregister(index);
    return copy;
}

static opal_process_name_t name_of(struct peer peer) {
    return (opal_process_name_t){.jobid = peer.job, .vpid = peer.index};
}

bool bridge_publish(const char *key, const void *bytes, size_t len) {
    int status;
    OPAL_MODEX_SEND_STRING(status, PMIX_GLOBAL, (char *)key, bytes, len);
    return status == OPAL_SUCCESS;
}

void *bridge_fetch(struct peer peer, const char *key, size_t *len) {
    int status;
    uint8_t *bytes = NULL;
    opal_process_name_t name = name_of(peer);
    OPAL_MODEX_RECV_STRING(status, key, &name, &bytes, len);
    return status == OPAL_SUCCESS ? bytes : NULL;
}

bool bridge_is_on_this_node(struct peer peer) {
    opal_proc_t *proc = ompi_proc_for_name(name_of(peer));
    return proc && OPAL_PROC_ON_LOCAL_NODE(proc->proc_flags);
}

struct peer bridge_member(ompi_group_t *group, uint32_t rank) {
    return peer_of(ompi_group_get_proc_name(group, (int)rank));
}

bool bridge_has_unacknowledged_failure(uint32_t comm) {
#if HAS_FAULT_TOLERANCE
    return !ompi_comm_is_any_source_enabled(ompi_comm_lookup(comm));
#else
    (void)comm;
    return false;
#endif
}

void bridge_report_failure(struct peer peer) {
#if HAS_FAULT_TOLERANCE
    ompi_errhandler_proc_failed((ompi_proc_t *)ompi_proc_for_name(name_of(peer)));
#else
    (void)peer;
#endif
}

void bridge_abort(void) {
    ompi_rte_abort(1, NULL);
    abort();
}

/* Where the fabric has no remote memory access, the target of a one-sided call serves it by
 * polling. The table's first entry is MPI_WIN_NULL. */
bool bridge_progress_others(bool may_yield) {
    /* The switch is the whole process's, so it is left alone when there are threads. */
    bool muted = !may_yield && !opal_using_threads() && opal_progress_set_yield_when_idle(false);
    opal_progress();
    if (muted) opal_progress_set_yield_when_idle(true);
    return ompi_mpi_windows.size - ompi_mpi_windows.number_free > 1;
}

void *bridge_buffer_take(size_t len) {
    return mca_pml_base_bsend_request_alloc_buf(len);
}

void bridge_buffer_return(void *buffer) {
    mca_pml_base_bsend_request_free(buffer);
}
