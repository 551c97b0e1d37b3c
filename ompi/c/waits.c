/* MPI_Wait and its kin. Each waits in the layer, which can sleep, until Open MPI's own function
 * will not block, and leaves statuses and errors to that. Requests of other components are polled
 * by Open MPI as ever. */
#include "component.h"

/* How far ahead of the one that is being looked at a request is fetched. */
enum { AHEAD = 8 };

static ompi_request_fns_t stock;

struct wait {
    ompi_request_t **requests;
    size_t count;
    /* Whether a request that succeeds can be freed at once, since nobody wants its status. */
    bool frees;
};

static inline bool is_ours(const ompi_request_t *request) {
    return request->req_free == request_free;
}

static inline bool has_failed(ompi_request_t *request) {
    if (request->req_state == OMPI_REQUEST_INACTIVE || !is_ours(request)) return false;
#if HAS_FAULT_TOLERANCE
    if (ompi_request_is_failed(request)) return true;
#endif
    if (!REQUEST_COMPLETE(request) || request->req_status.MPI_ERROR == MPI_SUCCESS) return false;
    request_heed_loss((request_t *)request);
    return true;
}

static bool any_has_failed(const struct wait *wait) {
    if (OPAL_LIKELY(!some_request_has_failed) && !FAULT_TOLERANT) return false;
    for (size_t i = 0; i < wait->count; i++) {
        if (has_failed(wait->requests[i])) return true;
    }
    return false;
}

/* Whether a request has succeeded or is not active. It is then freed, if `frees`. */
static ALWAYS_INLINE bool is_settled(ompi_request_t **handle, bool frees) {
    ompi_request_t *request = *handle;
    if (request == &ompi_request_empty) {
        if (frees) *handle = MPI_REQUEST_NULL;
        return true;
    }
    if (request->req_state == OMPI_REQUEST_INACTIVE) return true;
    if (!is_ours(request) || !REQUEST_COMPLETE(request)) return false;
    opal_atomic_rmb();
    if (OPAL_UNLIKELY(request->req_status.MPI_ERROR != MPI_SUCCESS)) return false;
    if (frees && request->req_persistent) {
        request->req_state = OMPI_REQUEST_INACTIVE;
    } else if (frees) {
        request_free(handle);
    }
    return true;
}

/* Drops the requests that are settled from the front of the list. */
static bool all_are_over(void *argument) {
    struct wait *wait = argument;
    ompi_request_t **next = wait->requests, **end = next + wait->count;
    for (bool frees = wait->frees; next != end && is_settled(next, frees); next++) {
        if (end - next > AHEAD) request_warm((const request_t *)next[AHEAD]);
    }
    wait->requests = next;
    wait->count = (size_t)(end - next);
    return next == end || !is_ours(*next) || has_failed(*next) || any_has_failed(wait);
}

static bool one_is_over(void *argument) {
    const struct wait *wait = argument;
    bool idle = true;
    if (any_has_failed(wait)) return true;
    for (size_t i = 0; i < wait->count; i++) {
        const ompi_request_t *request = wait->requests[i];
        if (request->req_state == OMPI_REQUEST_INACTIVE) continue;
        if (!is_ours(request) || REQUEST_COMPLETE(request)) return true;
        idle = false;
    }
    return idle;
}

/* Returns whether it has left Open MPI nothing to do. */
static inline bool wait_until(bool (*is_over)(void *), struct wait wait) {
    if (!is_over(&wait)) tagweave_wait(is_over, &wait);
    return wait.frees && wait.count == 0;
}

static int wait_one(ompi_request_t **request, ompi_status_public_t *status) {
    struct wait wait = {request, 1, status == MPI_STATUS_IGNORE};
    return wait_until(all_are_over, wait) ? OMPI_SUCCESS : stock.req_wait(request, status);
}

static int wait_all(size_t count, ompi_request_t **requests, ompi_status_public_t *statuses) {
    struct wait wait = {requests, count, statuses == MPI_STATUSES_IGNORE};
    if (wait_until(all_are_over, wait)) return OMPI_SUCCESS;
    return stock.req_wait_all(count, requests, statuses);
}

static int wait_any(size_t count, ompi_request_t **requests, int *index,
                    ompi_status_public_t *status) {
    wait_until(one_is_over, (struct wait){requests, count, false});
    return stock.req_wait_any(count, requests, index, status);
}

static int wait_some(size_t count, ompi_request_t **requests, int *done, int *indices,
                     ompi_status_public_t *statuses) {
    wait_until(one_is_over, (struct wait){requests, count, false});
    return stock.req_wait_some(count, requests, done, indices, statuses);
}

void waits_open(void) {
    if (ompi_request_functions.req_wait == wait_one) return;
    stock = ompi_request_functions;
    ompi_request_functions.req_wait = wait_one;
    ompi_request_functions.req_wait_all = wait_all;
    ompi_request_functions.req_wait_any = wait_any;
    ompi_request_functions.req_wait_some = wait_some;
}

void waits_close(void) {
    if (ompi_request_functions.req_wait == wait_one) ompi_request_functions = stock;
}
