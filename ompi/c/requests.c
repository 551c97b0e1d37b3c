/* Requests: their storage, and their way from start to completion to release. */
#include "component.h"

enum { REQUESTS_PER_BATCH = 64 };

bool some_request_has_failed;
static opal_free_list_t spare_requests;

static ALWAYS_INLINE void release(request_t *request) {
    if (OPAL_THREAD_ADD_FETCH32(&request->holds, -1) > 0) return;
    ompi_request_t *header = &request->base.req_ompi;
    ompi_communicator_t *comm = header->req_mpi_object.comm;
    if (OPAL_UNLIKELY(request->has_cursor)) {
        cursor_close(&request->cursor);
        OBJ_RELEASE(request->base.req_datatype);
    }
    OMPI_REQUEST_FINI(header);
    opal_free_list_return(&spare_requests, &header->super);
    OBJ_RELEASE(comm);
}

/* A program may still cancel a receive of its own, so a lost sender matters only once the program
 * collects the request. */
static bool may_be_withdrawn(const request_t *request) {
    const mca_pml_base_request_t *base = &request->base;
    return base->req_type == MCA_PML_REQUEST_RECV && base->req_tag >= MPI_ANY_TAG &&
           base->req_ompi.req_complete_cb == NULL;
}

static ALWAYS_INLINE void complete(request_t *request, const struct outcome *outcome, int error) {
    ompi_request_t *header = &request->base.req_ompi;
    set_status(&header->req_status, outcome);
    /* The callbacks of one-sided calls read the tag of a send, as ob1 gives it. */
    if (request->base.req_type == MCA_PML_REQUEST_SEND) {
        header->req_status.MPI_TAG = request->base.req_tag;
    }
    header->req_status.MPI_ERROR = error;
    ompi_request_complete(header, true);
}

void bridge_succeed(request_t *request, int source, int tag, size_t len) {
    complete(request, &(struct outcome){.source = source, .tag = tag, .len = len}, MPI_SUCCESS);
    release(request);
}

/* The last release may destroy a communicator, and with threads any release may be the last. */
bool bridge_try_succeed(request_t *request, int source, int tag, size_t len) {
    if (opal_using_threads() || request->base.req_ompi.req_complete_cb || request->holds < 2) {
        return false;
    }
    complete(request, &(struct outcome){.source = source, .tag = tag, .len = len}, MPI_SUCCESS);
    request->holds--;
    return true;
}

void bridge_fail(request_t *request, const struct outcome *outcome) {
    int error =
        error_class(outcome->verdict, COMM_INDEX(request->base.req_ompi.req_mpi_object.comm));
    some_request_has_failed |= error != MPI_SUCCESS;
    request->lost = outcome->lost;
    request->has_lost = outcome->verdict == VERDICT_LOST;
    if (request->has_lost && !may_be_withdrawn(request)) tagweave_abort_for(request->lost);
    complete(request, outcome, error);
    release(request);
}

ALWAYS_INLINE int request_free(ompi_request_t **handle) {
    request_t *request = (request_t *)*handle;
    if (OPAL_UNLIKELY(request->has_lost)) tagweave_abort_for(request->lost);
    *handle = MPI_REQUEST_NULL;
    release(request);
    return OMPI_SUCCESS;
}

static int request_cancel(ompi_request_t *header, int flag) {
    request_t *request = (request_t *)header;
    (void)flag;
#if HAS_FAULT_TOLERANCE
    /* Fault tolerance sets the error and then cancels. The layer ends such an operation itself,
     * after it has matched what did arrive. */
    int error = header->req_status.MPI_ERROR;
    if (FAULT_TOLERANT && (error == MPI_ERR_PROC_FAILED || error == MPI_ERR_REVOKED)) {
        return OMPI_SUCCESS;
    }
#endif
    if (!REQUEST_COMPLETE(header)) {
        tagweave_cancel(request->operation, request);
    } else if (request->has_lost && !FAULT_TOLERANT) {
        request->has_lost = false;
        header->req_status = ompi_status_empty;
        header->req_status._cancelled = true;
    }
    return OMPI_SUCCESS;
}

static void construct(request_t *request) {
    ompi_request_t *header = &request->base.req_ompi;
    header->req_type = OMPI_REQUEST_PML;
    header->req_start = request_start_all;
    header->req_free = request_free;
    header->req_cancel = request_cancel;
}

/* The convertor is constructed only for a transfer that needs it. */
static OBJ_CLASS_INSTANCE(request_t, ompi_request_t, construct, NULL);

int requests_open(void) {
    OBJ_CONSTRUCT(&spare_requests, opal_free_list_t);
    return opal_free_list_init(&spare_requests, sizeof(request_t), opal_cache_line_size,
                               OBJ_CLASS(request_t), 0, 0, 0, -1, REQUESTS_PER_BATCH, NULL, 0, NULL,
                               NULL, NULL);
}

void requests_close(void) {
    OBJ_DESTRUCT(&spare_requests);
}

ALWAYS_INLINE request_t *request_new(ompi_communicator_t *comm, bool persistent) {
    request_t *request = (request_t *)opal_free_list_get(&spare_requests);
    if (OPAL_UNLIKELY(!request)) return NULL;
    request_warm((const request_t *)spare_requests.super.opal_lifo_head.data.item);
    ompi_request_t *header = &request->base.req_ompi;
    OMPI_REQUEST_INIT(header, persistent);
    OBJ_RETAIN(comm);
    header->req_mpi_object.comm = comm;
    header->req_status.MPI_ERROR = MPI_SUCCESS;
    request->holds = 1;
    request->has_lost = false;
    return request;
}

static inline void activate(request_t *request) {
    ompi_request_t *header = &request->base.req_ompi;
    if (OPAL_UNLIKELY(header->req_persistent)) {
        /* Another thread may not have let go of the last operation yet. */
        OPAL_THREAD_ADD_FETCH32(&request->holds, 1);
        header->req_status.MPI_ERROR = MPI_SUCCESS;
        header->req_complete = REQUEST_PENDING;
        request->has_lost = false;
    } else {
        request->holds = 2;
    }
    header->req_state = OMPI_REQUEST_ACTIVE;
}

/* Ties a request to a send that has been started, and has not succeeded yet. */
void request_adopt(request_t *request, const struct outcome *outcome) {
    activate(request);
    if (outcome->verdict == VERDICT_PENDING) {
        tagweave_adopt_send(request->operation, request);
    } else {
        bridge_fail(request, outcome);
    }
}

ALWAYS_INLINE void request_start(request_t *request, const struct transfer *transfer,
                                 void *claimed) {
    struct outcome outcome;
    if (transfer->mode == MODE_RECEIVE) {
        activate(request);
        tagweave_start_receive(transfer, claimed, request, &request->operation);
    } else if (tagweave_start_send(transfer, &request->operation, &outcome)) {
        activate(request);
        bridge_succeed(request, MPI_ANY_SOURCE, MPI_ANY_TAG, 0);
    } else {
        request_adopt(request, &outcome);
    }
}

int request_start_all(size_t count, ompi_request_t **requests) {
    for (size_t i = 0; i < count; i++) {
        if (!requests[i] || requests[i]->req_type != OMPI_REQUEST_PML) continue;
        request_t *request = (request_t *)requests[i];
        if (request->has_cursor) cursor_rewind(&request->cursor);
        request_start(request, &request->transfer, NULL);
    }
    return OMPI_SUCCESS;
}
