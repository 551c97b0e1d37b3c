/* The component as Open MPI loads it: its start and end, its peers and its communicators. */
#include "component.h"

#include "ompi/mca/bml/base/base.h"
#include "ompi/mca/pml/base/base.h"
#include "ompi/runtime/mpiruntime.h"

#include <stdio.h>

#if HAS_SESSIONS
#include "ompi/instance/instance.h"
#endif

#define QUOTE(word) #word
#define TO_TEXT(number) QUOTE(number)

static bool matches_running_library(bool explain) {
    char running[MPI_MAX_LIBRARY_VERSION_STRING] = "";
    int len;
    const char *built =
        "Open MPI v" TO_TEXT(OMPI_MAJOR_VERSION) "." TO_TEXT(OMPI_MINOR_VERSION) ".";
    PMPI_Get_library_version(running, &len);
    running[strcspn(running, ",")] = '\0';
    bool same_series = strncmp(running, built, strlen(built)) == 0;
    bool same_layout = same_series &&
                       ompi_communicator_t_class.cls_sizeof == sizeof(ompi_communicator_t) &&
                       ompi_datatype_t_class.cls_sizeof == sizeof(ompi_datatype_t) &&
                       ompi_group_t_class.cls_sizeof == sizeof(ompi_group_t) &&
                       mca_pml_base_request_t_class.cls_sizeof == sizeof(mca_pml_base_request_t);
    if (explain && !same_layout) {
        (void)fprintf(stderr,
                      "[tagweave] error: this component was built for %s%d%s, and the program "
                      "runs on %s: run `make plugin` with that Open MPI's mpicc on the path\n",
                      built, OMPI_RELEASE_VERSION, same_series ? " with other options" : "",
                      running);
    }
    return same_layout;
}

struct peer peer_of(opal_process_name_t name) {
    return (struct peer){name.jobid, name.vpid};
}

/* Revoke and agree travel over the BTLs, and count on the PML to connect them. */
static int connect_btls(ompi_proc_t **procs, size_t count) {
    if (mca_bml.bml_add_procs == NULL) return OMPI_ERR_UNREACH;
    opal_bitmap_t reachable;
    OBJ_CONSTRUCT(&reachable, opal_bitmap_t);
    int status = opal_bitmap_init(&reachable, (int)count);
    if (status == OPAL_SUCCESS) status = mca_bml.bml_add_procs(count, procs, &reachable);
    OBJ_DESTRUCT(&reachable);
    return status;
}

static int add_procs(ompi_proc_t **procs, size_t count) {
    if (count == 0) return OMPI_SUCCESS;
    int status = mca_pml_base_pml_check_selected("tagweave", procs, count);
    if (status != OMPI_SUCCESS) return status;
    /* If everyone agrees with one process of a job, all agree. Of its own job that is the first. */
    struct peer witness = peer_of(procs[0]->super.proc_name);
    if (witness.job == OMPI_PROC_MY_NAME->jobid) witness.index = 0;
    if (!tagweave_check_peer(witness)) return OMPI_ERR_UNREACH;
    return FAULT_TOLERANT ? connect_btls(procs, count) : OMPI_SUCCESS;
}

static int del_procs(ompi_proc_t **procs, size_t count) {
    return mca_bml.bml_del_procs ? mca_bml.bml_del_procs(count, procs) : OMPI_SUCCESS;
}

#if HAS_SESSIONS
/* MPI_Finalize has a barrier, after which no send can be outstanding. Sessions have none. */
static void finish_sends(void) {
    if (ompi_mpi_state == OMPI_MPI_STATE_NOT_INITIALIZED) tagweave_finish_sends();
}
#endif

static int enable(bool enabled) {
    (void)enabled;
#if HAS_SESSIONS
    /* Registered this late, it runs before the communicators are destroyed. */
    ompi_mpi_instance_append_finalize(finish_sends);
#endif
    waits_open();
    return OMPI_SUCCESS;
}

static struct group group_of(ompi_group_t *group) {
    return (struct group){group, (uint32_t)ompi_group_size(group)};
}

static int add_comm(ompi_communicator_t *comm) {
    struct communicator description = {
        .index = COMM_INDEX(comm),
        .rank = (uint32_t)ompi_comm_rank(comm),
        .local = group_of(comm->c_local_group),
        .remote = group_of(OMPI_COMM_IS_INTER(comm) ? comm->c_remote_group : comm->c_local_group),
#if HAS_SESSIONS
        .extended_cid = {comm->c_contextid.cid_base, comm->c_contextid.cid_sub.u64},
        .has_global_index = OMPI_COMM_IS_GLOBAL_INDEX(comm),
#else
        .has_global_index = true,
#endif
    };
    return tagweave_add_comm(&description) ? OMPI_SUCCESS : OMPI_ERR_OUT_OF_RESOURCE;
}

static int del_comm(ompi_communicator_t *comm) {
    tagweave_del_comm(COMM_INDEX(comm));
    return OMPI_SUCCESS;
}

#if HAS_FAULT_TOLERANCE
_Static_assert(MCA_COLL_BASE_TAG_FT_END == -30 && MCA_COLL_BASE_TAG_FT_BASE == -27,
               "RECOVERY_TAGS in comms.rs");

static void note_failures(ompi_communicator_t *comm, ompi_group_t *group, bool remote) {
    for (int rank = 0; rank < ompi_group_size(group); rank++) {
        if (!ompi_comm_is_proc_active(comm, rank, remote)) {
            tagweave_note_failure(bridge_member(group, rank));
        }
    }
}

/* Open MPI revokes the collectives of every communicator that a dead process was in. */
static int revoke_comm(ompi_communicator_t *comm, bool collectives_only) {
    comm->coll_revoked = true;
    comm->comm_revoked |= !collectives_only;
    note_failures(comm, comm->c_local_group, false);
    if (OMPI_COMM_IS_INTER(comm)) {
        note_failures(comm, comm->c_remote_group, true);
        if (comm->c_local_comm) revoke_comm(comm->c_local_comm, collectives_only);
    }
    tagweave_revoke(COMM_INDEX(comm), collectives_only);
    return OMPI_SUCCESS;
}
#endif

static int dump(ompi_communicator_t *comm, int verbose) {
    (void)comm, (void)verbose;
    return OMPI_ERR_NOT_SUPPORTED;
}

static mca_pml_base_module_t module = {
    .pml_add_procs = add_procs,
    .pml_del_procs = del_procs,
    .pml_enable = enable,
    .pml_progress = tagweave_progress,
    .pml_add_comm = add_comm,
    .pml_del_comm = del_comm,
#if HAS_FAULT_TOLERANCE
    .pml_revoke_comm = revoke_comm,
#endif
    .pml_start = request_start_all,
    .pml_dump = dump,
};

static int declare_parameters(void) {
    if (matches_running_library(false)) tagweave_declare_parameters();
    return OMPI_SUCCESS;
}

/* Open MPI calls this only if the `pml` parameter names the component. */
static mca_pml_base_module_t *open_module(int *priority, bool progress_threads, bool threads) {
    if (!matches_running_library(true)) return NULL;
    struct limits limits = {0};
    struct job job = {
        .me = peer_of(*OMPI_PROC_MY_NAME),
        .size = ompi_process_info.num_procs,
        .local_size = ompi_process_info.num_local_peers + 1,
        .local_rank = ompi_process_info.my_local_rank,
        .fault_tolerant = FAULT_TOLERANT,
        .verbose = ompi_pml_base_framework.framework_verbose > 0,
    };
    if (!tagweave_open(&job, &limits)) return NULL;
    if (mca_base_framework_open(&ompi_bml_base_framework, 0) != OMPI_SUCCESS ||
        requests_open() != OMPI_SUCCESS) {
        tagweave_close();
        return NULL;
    }
    /* One-sided calls use the BTLs. A site may have none, which is no fault until one is needed. */
    mca_bml_base_init(progress_threads, threads);
    messages_open(&module, &limits);
    module.pml_max_contextid = limits.communicators;
    module.pml_max_tag = limits.max_tag;
#if HAS_SESSIONS
    module.pml_flags = limits.extended_cids ? MCA_PML_BASE_FLAG_SUPPORTS_EXT_CID : 0;
#endif
    *priority = 100;
    return &module;
}

static int close_module(void) {
    waits_close();
    tagweave_close();
    requests_close();
    if (mca_bml.bml_finalize) mca_bml.bml_finalize();
    return mca_base_framework_close(&ompi_bml_base_framework);
}

__attribute__((visibility("default"))) mca_pml_base_component_t mca_pml_tagweave_component = {
    .pmlm_version =
        {
#if HAS_SESSIONS
            MCA_PML_BASE_VERSION_2_1_0,
#else
            MCA_PML_BASE_VERSION_2_0_0,
#endif
            .mca_component_name = "tagweave",
            MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
                                  OMPI_RELEASE_VERSION),
            .mca_register_component_params = declare_parameters,
        },
    .pmlm_init = open_module,
    .pmlm_finalize = close_module,
};
