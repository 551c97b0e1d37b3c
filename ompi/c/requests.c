/* Requests: their storage, and their way from start to completion to release. */
#include "component.h"

enum { REQUESTS_PER_BATCH = 64 };

bool some_request_has_failed;
static opal_free_list_t spare_requests;

static inline request_t *request_of(struct ticket *ticket) {
    return (request_t *)((char *)ticket - offsetof(request_t, ticket));
}

static NO_INLINE void drop_cursor(request_t *request) {
    cursor_close(&request->cursor);
    OBJ_RELEASE(request->base.req_datatype);
    request->base.req_datatype = NULL;
}

static ALWAYS_INLINE void release(request_t *request) {
    if (OPAL_THREAD_ADD_FETCH32(&request->holds, -1) > 0) return;
    ompi_communicator_t *comm = request->header.req_mpi_object.comm;
    if (OPAL_UNLIKELY(request->base.req_datatype)) drop_cursor(request);
    OMPI_REQUEST_FINI(&request->header);
    opal_free_list_return(&spare_requests, &request->header.super);
    OBJ_RELEASE(comm);
}

/* A program may still cancel a receive of its own, so a lost sender matters only once the program
 * collects the request. */
static bool may_be_withdrawn(const request_t *request) {
    return request->base.req_type == MCA_PML_REQUEST_RECV &&
           request->header.req_status.MPI_TAG >= MPI_ANY_TAG &&
           request->header.req_complete_cb == NULL;
}

static inline bool has_lost(const request_t *request) {
    return OPAL_UNLIKELY(request->header.req_status.MPI_ERROR != MPI_SUCCESS) && request->has_lost;
}

ALWAYS_INLINE void request_heed_loss(const request_t *request) {
    if (has_lost(request)) tagweave_abort_for(request->lost);
}

static ALWAYS_INLINE void describe_end(request_t *request, const struct outcome *outcome,
                                       int error) {
    ompi_status_public_t *status = &request->header.req_status;
    int tag = status->MPI_TAG;
    set_status(status, outcome);
    /* The callbacks of one-sided calls read the tag of a send, as ob1 gives it. */
    if (request->base.req_type == MCA_PML_REQUEST_SEND) status->MPI_TAG = tag;
    status->MPI_ERROR = error;
}

static ALWAYS_INLINE void succeed(request_t *request, int source, int tag, size_t len) {
    describe_end(request, &(struct outcome){.source = source, .tag = tag, .len = len}, MPI_SUCCESS);
    ompi_request_complete(&request->header, true);
}

void bridge_succeed(struct ticket *ticket, int source, int tag, size_t len) {
    succeed(request_of(ticket), source, tag, len);
    release(request_of(ticket));
}

/* The last release may destroy a communicator, and with threads any release may be the last. */
bool bridge_try_succeed(struct ticket *ticket, int source, int tag, size_t len) {
    request_t *request = request_of(ticket);
    int32_t holds = request->holds;
    if (OPAL_UNLIKELY(opal_using_threads() || request->header.req_complete_cb || holds < 2)) {
        return false;
    }
    request->holds = holds - 1;
    succeed(request, source, tag, len);
    return true;
}

void bridge_fail(struct ticket *ticket, const struct outcome *outcome) {
    request_t *request = request_of(ticket);
    int error = error_class(outcome->verdict, COMM_INDEX(request->header.req_mpi_object.comm));
    some_request_has_failed |= error != MPI_SUCCESS;
    request->lost = outcome->lost;
    request->has_lost = outcome->verdict == VERDICT_LOST;
    if (request->has_lost && !may_be_withdrawn(request)) tagweave_abort_for(request->lost);
    describe_end(request, outcome, error);
    ompi_request_complete(&request->header, true);
    release(request);
}

ALWAYS_INLINE int request_free(ompi_request_t **handle) {
    request_t *request = (request_t *)*handle;
    request_heed_loss(request);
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
        tagweave_cancel(&request->ticket);
    } else if (has_lost(request) && !FAULT_TOLERANT) {
        request->has_lost = false;
        header->req_status = ompi_status_empty;
        header->req_status._cancelled = true;
    }
    return OMPI_SUCCESS;
}

static void construct(request_t *request) {
    ompi_request_t *header = &request->header;
    request->base.req_datatype = NULL;
    request->has_lost = false;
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

static ALWAYS_INLINE request_t *set_up(void *item, ompi_communicator_t *comm, enum mode mode,
                                       bool persistent) {
    request_t *request = item;
    if (OPAL_UNLIKELY(!request)) return NULL;
    request_warm((const request_t *)spare_requests.super.opal_lifo_head.data.item);
    OBJ_RETAIN(comm);
    OMPI_REQUEST_INIT(&request->header, persistent);
    request->header.req_mpi_object.comm = comm;
    request->header.req_status.MPI_ERROR = MPI_SUCCESS;
    request->base.req_type = mode == MODE_RECEIVE ? MCA_PML_REQUEST_RECV : MCA_PML_REQUEST_SEND;
    /* Any other starts at once. */
    request->holds = persistent ? 1 : 2;
    return request;
}

ALWAYS_INLINE request_t *request_new(ompi_communicator_t *comm, enum mode mode, bool persistent) {
    return set_up(opal_free_list_get(&spare_requests), comm, mode, persistent);
}

/* A new request for a receive, if that takes no call and no atomic operation. */
ALWAYS_INLINE request_t *request_at_hand(ompi_communicator_t *comm) {
    if (opal_using_threads()) return NULL;
    return set_up(opal_lifo_pop_st(&spare_requests.super), comm, MODE_RECEIVE, false);
}

/* Until the operation ends, the status holds the tag of the call. */
ALWAYS_INLINE void request_activate(request_t *request, int tag) {
    request->header.req_status.MPI_TAG = tag;
    request->header.req_state = OMPI_REQUEST_ACTIVE;
}

/* Ties an active request to a send that has been started, and has not succeeded yet. */
void request_adopt(request_t *request, const struct outcome *outcome) {
    if (outcome->verdict == VERDICT_PENDING) {
        tagweave_adopt_send(&request->ticket);
    } else {
        bridge_fail(&request->ticket, outcome);
    }
}

ALWAYS_INLINE void request_start(request_t *request, const struct transfer *transfer,
                                 void *claimed) {
    struct outcome outcome;
    request_activate(request, transfer->address.tag);
    if (transfer->mode == MODE_RECEIVE) {
        tagweave_start_receive(transfer, claimed, &request->ticket);
    } else if (tagweave_start_send(transfer, &request->ticket.operation, &outcome)) {
        bridge_succeed(&request->ticket, MPI_ANY_SOURCE, MPI_ANY_TAG, 0);
    } else {
        request_adopt(request, &outcome);
    }
}

int request_start_all(size_t count, ompi_request_t **requests) {
    for (size_t i = 0; i < count; i++) {
        if (!requests[i] || requests[i]->req_type != OMPI_REQUEST_PML) continue;
        request_t *request = (request_t *)requests[i];
        if (request->base.req_datatype) cursor_rewind(&request->cursor);
        /* Another thread may not have let go of the last operation yet. */
        OPAL_THREAD_ADD_FETCH32(&request->holds, 1);
        request->header.req_status.MPI_ERROR = MPI_SUCCESS;
        request->header.req_complete = REQUEST_PENDING;
        request_start(request, &request->transfer, NULL);
    }
    return OMPI_SUCCESS;
}
