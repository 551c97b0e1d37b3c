/* What the C files of the bridge share. */
#ifndef TAGWEAVE_COMPONENT_H
#define TAGWEAVE_COMPONENT_H

#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/pml/base/pml_base_request.h"
#include "ompi/mca/pml/pml.h"
#include "ompi/proc/proc.h"

#include "bridge.h"

#if OMPI_MAJOR_VERSION == 5 && OMPI_MINOR_VERSION == 0
#define HAS_SESSIONS 1
#define COMM_INDEX(comm) ((comm)->c_index)
#elif OMPI_MAJOR_VERSION == 4 && OMPI_MINOR_VERSION == 1
#define HAS_SESSIONS 0
#define COMM_INDEX(comm) ((comm)->c_contextid)
#else
#error "tagweave builds for Open MPI 4.1 and 5.0: put the mpicc of one of them on the path"
#endif

#if HAS_SESSIONS && OPAL_ENABLE_FT_MPI
#define HAS_FAULT_TOLERANCE 1
#define FAULT_TOLERANT OPAL_UNLIKELY(ompi_ftmpi_enabled)
#else
#define HAS_FAULT_TOLERANCE 0
#define FAULT_TOLERANT false
#endif

/* These exist in one series only. Weak references let the other series load the component, which
 * can then say what is wrong. */
#pragma weak ompi_ftmpi_enabled
#pragma weak opal_accelerator_base_selected_component
#pragma weak opal_pmix
#pragma weak opal_value_t_class
#pragma weak orte_process_info

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define NO_INLINE __attribute__((noinline))

/* Fault tolerance reads every PML request as an mca_pml_base_request_t. A usual request touches
 * nothing past its `req_datatype`, which keeps more of them in the cache. */
typedef struct request {
    union {
        mca_pml_base_request_t base;
        /* Ours lie in the two words that the base leaves to its PML. */
        struct {
            ompi_request_t header;
            struct ticket ticket;
            /* One for the program's handle, and one for each operation that has not ended. */
            volatile int32_t holds;
        };
    };
    /* The peer whose loss ended the operation, if `has_lost`. */
    bool has_lost;
    struct peer lost;
    /* Only in a persistent request. */
    struct transfer transfer;
    /* Only with a `req_datatype`. */
    struct cursor cursor;
} request_t;

_Static_assert(offsetof(request_t, ticket) == offsetof(request_t, base.req_pml_complete) &&
                   offsetof(request_t, holds) == offsetof(request_t, base.req_free_called),
               "ours lie over nothing that Open MPI reads");

/* Starts to fetch what is always touched. Where thousands are in use, it is in a far cache. */
static inline void request_warm(const request_t *request) {
    __builtin_prefetch(&request->header.super, 1);
    __builtin_prefetch(&request->header.req_status, 1);
    __builtin_prefetch(&request->ticket, 1);
}

/* component.c */
struct peer peer_of(opal_process_name_t name);

/* messages.c */
void messages_open(mca_pml_base_module_t *module, const struct limits *limits);
void cursor_close(struct cursor *cursor);
void cursor_rewind(struct cursor *cursor);
int error_class(enum verdict verdict, uint32_t comm);
void set_status(ompi_status_public_t *status, const struct outcome *outcome);

/* requests.c */
int requests_open(void);
void requests_close(void);
request_t *request_new(ompi_communicator_t *comm, enum mode mode, bool persistent);
request_t *request_at_hand(ompi_communicator_t *comm);
void request_activate(request_t *request, int tag);
void request_heed_loss(const request_t *request);
void request_start(request_t *request, const struct transfer *transfer, void *claimed);
void request_adopt(request_t *request, const struct outcome *outcome);
int request_start_all(size_t count, ompi_request_t **requests);
int request_free(ompi_request_t **handle);
extern bool some_request_has_failed;

/* waits.c */
void waits_open(void);
void waits_close(void);

#endif
