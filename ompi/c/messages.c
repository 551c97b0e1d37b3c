/* The PML's point-to-point calls, which turn Open MPI's arguments into transfers. */
#include "component.h"

#include "ompi/message/message.h"
#include "opal/runtime/opal_params.h"

#if HAS_SESSIONS
#include "opal/mca/accelerator/base/base.h"
#define ON_DEVICE CONVERTOR_ACCELERATOR
/* Only later releases of 5.0 have it. */
extern const opal_datatype_t opal_datatype_float128_complex __attribute__((weak));
#else
#define ON_DEVICE CONVERTOR_CUDA
#endif

_Static_assert(MPI_ANY_SOURCE == -1 && MPI_ANY_TAG == -1, "ANY in bridge.rs");

/* Whether a buffer may be in a device's memory, which only a convertor can tell. */
static bool has_accelerator;
/* The flag of the datatypes whose calls are usual. With a device or fault tolerance, none are. */
static uint16_t usual_types;
static size_t inject_limit;
/* The predefined types of over 16 bytes, by the bits of `bdt_used`, which differ by release. */
static uint32_t wide_values;

static bool open_cursor(struct transfer *transfer, struct cursor *cursor,
                        opal_convertor_t *convertor, const void *buffer, size_t count,
                        opal_datatype_t *type) {
    OBJ_CONSTRUCT(convertor, opal_convertor_t);
    if (transfer->mode == MODE_RECEIVE) {
        opal_convertor_copy_and_prepare_for_recv(ompi_mpi_local_convertor, type, count, buffer, 0,
                                                 convertor);
    } else {
        opal_convertor_copy_and_prepare_for_send(ompi_mpi_local_convertor, type, count, buffer, 0,
                                                 convertor);
    }
    *cursor = (struct cursor){.convertor = convertor};
    cursor->has_wide_values =
        !(type->flags & OPAL_DATATYPE_FLAG_CONTIGUOUS) && (type->bdt_used & wide_values);
    if (convertor->flags & ON_DEVICE) {
        if (cursor->has_wide_values && transfer->mode == MODE_RECEIVE) {
            ompi_rte_abort(1, "tagweave: scattered values of over 16 bytes cannot be received into "
                              "device memory; receive them contiguously");
        }
        return true;
    }
    if (opal_convertor_need_buffers(convertor)) return true;
    cursor_close(cursor);
    return false;
}

void cursor_close(struct cursor *cursor) {
    OBJ_DESTRUCT(cursor->convertor);
}

/* The buffer of a persistent request changes between its starts. */
void cursor_rewind(struct cursor *cursor) {
    cursor->ahead_offset = cursor->ahead_len = 0;
    bridge_seek(cursor->convertor, 0);
}

size_t bridge_seek(opal_convertor_t *convertor, size_t offset) {
    size_t start = 0;
    if (offset == convertor->bConverted) return offset;
    /* From the start, so that no half-unpacked value is carried along. */
    opal_convertor_set_position(convertor, &start);
    opal_convertor_set_position(convertor, &offset);
    return offset;
}

size_t bridge_pack(opal_convertor_t *convertor, void *piece, size_t len) {
    struct iovec vector = {piece, len};
    opal_convertor_pack(convertor, &vector, &(uint32_t){1}, &len);
    return len;
}

void *bridge_next_block(opal_convertor_t *convertor, size_t *len) {
    struct iovec vector = {NULL, 0};
    opal_convertor_raw(convertor, &vector, &(uint32_t){1}, len);
    return vector.iov_base;
}

void bridge_unpack(opal_convertor_t *convertor, const void *piece, size_t len) {
    struct iovec vector = {(void *)piece, len};
    opal_convertor_unpack(convertor, &vector, &(uint32_t){1}, &len);
}

/* The arguments that every send and receive has. */
struct call {
    const void *buffer;
    size_t count;
    ompi_datatype_t *type;
    int rank, tag;
    enum mode mode;
    ompi_communicator_t *comm;
};

static inline enum mode mode_of(mca_pml_base_send_mode_t mode) {
    if (mode == MCA_PML_BASE_SEND_SYNCHRONOUS) return MODE_SYNCHRONOUS;
    return mode == MCA_PML_BASE_SEND_BUFFERED ? MODE_BUFFERED : MODE_STANDARD;
}

static inline bool is_plain(struct call call) {
    uint16_t flags = call.type->super.flags;
    return !has_accelerator && ((flags & OPAL_DATATYPE_FLAG_NO_GAPS) ||
                                (call.count == 1 && (flags & OPAL_DATATYPE_FLAG_CONTIGUOUS)));
}

static inline bool is_usual(struct call call) {
    return OPAL_LIKELY(call.type->super.flags & usual_types);
}

static inline bool is_usual_receive(struct call call) {
    return is_usual(call) && call.rank != MPI_ANY_SOURCE && call.tag != MPI_ANY_TAG;
}

static ALWAYS_INLINE void describe_plainly(struct transfer *transfer, struct call call) {
    *transfer = (struct transfer){
        .address = {COMM_INDEX(call.comm), call.rank, call.tag},
        .mode = call.mode,
        .base = (char *)call.buffer + call.type->super.true_lb,
        .len = call.count * call.type->super.size,
    };
}

/* `cursor` and `convertor` are touched only if the call is not plain. */
static ALWAYS_INLINE void describe(struct transfer *transfer, struct call call,
                                   struct cursor *cursor, opal_convertor_t *convertor) {
    describe_plainly(transfer, call);
    if (OPAL_UNLIKELY(!is_plain(call)) && transfer->len > 0 &&
        open_cursor(transfer, cursor, convertor, call.buffer, call.count, &call.type->super)) {
        transfer->cursor = cursor;
    }
}

static ALWAYS_INLINE bool is_injected(struct call call) {
    struct transfer plain;
    describe_plainly(&plain, call);
    return is_usual(call) && call.mode == MODE_STANDARD && plain.len <= inject_limit &&
           tagweave_inject(plain.base, plain.len, plain.address.comm, call.rank, call.tag);
}

int error_class(enum verdict verdict, uint32_t comm) {
    switch (verdict) {
    case VERDICT_DONE:
    case VERDICT_PENDING:
    case VERDICT_CANCELLED: return MPI_SUCCESS;
    case VERDICT_TRUNCATED: return MPI_ERR_TRUNCATE;
    case VERDICT_NO_BUFFER: return MPI_ERR_BUFFER;
    case VERDICT_BAD_ARGUMENT: return MPI_ERR_ARG;
#if HAS_FAULT_TOLERANCE
    case VERDICT_LOST:
    case VERDICT_REVOKED:
        return ompi_comm_is_revoked(ompi_comm_lookup(comm)) ? MPI_ERR_REVOKED : MPI_ERR_PROC_FAILED;
#endif
    default: (void)comm; return MPI_ERR_OTHER;
    }
}

void set_status(ompi_status_public_t *status, const struct outcome *outcome) {
    status->MPI_SOURCE = outcome->source;
    status->MPI_TAG = outcome->tag;
    status->_ucount = outcome->len;
    status->_cancelled = outcome->verdict == VERDICT_CANCELLED;
}

static ALWAYS_INLINE int report(const struct outcome *outcome, const ompi_communicator_t *comm,
                                ompi_status_public_t *status) {
    if (status != MPI_STATUS_IGNORE) set_status(status, outcome);
    if (OPAL_LIKELY(outcome->verdict == VERDICT_DONE)) return MPI_SUCCESS;
    return error_class(outcome->verdict, COMM_INDEX(comm));
}

static ALWAYS_INLINE int block(struct call call, void *claimed, ompi_status_public_t *status) {
    struct transfer transfer;
    struct cursor cursor;
    opal_convertor_t convertor;
    struct outcome outcome;
    describe(&transfer, call, &cursor, &convertor);
    if (call.mode == MODE_RECEIVE) {
        tagweave_receive(&transfer, claimed, &outcome);
    } else if (tagweave_send(&transfer, &outcome)) {
        outcome.verdict = VERDICT_DONE;
    }
    if (OPAL_UNLIKELY(transfer.cursor)) cursor_close(&cursor);
    return report(&outcome, call.comm, status);
}

/* Without `transfer`, the request is persistent and keeps its own. */
static ALWAYS_INLINE request_t *prepare(struct call call, struct transfer *transfer,
                                        ompi_request_t **handle) {
    request_t *request = request_new(call.comm, call.mode, !transfer);
    if (OPAL_UNLIKELY(!request)) return NULL;
    mca_pml_base_request_t *base = &request->base;
    if (!transfer) transfer = &request->transfer;
    describe(transfer, call, &request->cursor, &base->req_convertor);
    /* The program may free the datatype at once, and a convertor goes on reading it. */
    if (OPAL_UNLIKELY(transfer->cursor)) {
        base->req_datatype = call.type;
        OBJ_RETAIN(call.type);
    }
    if (FAULT_TOLERANT) {
        base->req_peer = call.rank;
        base->req_tag = call.tag;
    }
    *handle = &request->header;
    return request;
}

static ALWAYS_INLINE int start(struct call call, void *claimed, ompi_request_t **handle) {
    struct transfer transfer;
    request_t *request = prepare(call, &transfer, handle);
    if (OPAL_UNLIKELY(!request)) return OMPI_ERR_OUT_OF_RESOURCE;
    request_start(request, &transfer, claimed);
    return OMPI_SUCCESS;
}

static int pml_send(const void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
                    mca_pml_base_send_mode_t mode, ompi_communicator_t *comm) {
    struct call call = {buffer, count, type, rank, tag, mode_of(mode), comm};
    return is_injected(call) ? OMPI_SUCCESS : block(call, NULL, MPI_STATUS_IGNORE);
}

static int pml_isend(const void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
                     mca_pml_base_send_mode_t mode, ompi_communicator_t *comm,
                     ompi_request_t **handle) {
    struct call call = {buffer, count, type, rank, tag, mode_of(mode), comm};
    *handle = &ompi_request_empty;
    if (OPAL_LIKELY(is_injected(call))) return OMPI_SUCCESS;
    if (OPAL_UNLIKELY(!is_plain(call))) return start(call, NULL, handle);
    struct transfer transfer;
    describe_plainly(&transfer, call);
    struct outcome outcome;
    uint32_t operation;
    if (tagweave_start_send(&transfer, &operation, &outcome)) return OMPI_SUCCESS;
    request_t *request = prepare(call, &transfer, handle);
    if (OPAL_UNLIKELY(!request)) ompi_rte_abort(1, "tagweave: no memory is left for a request");
    request->ticket.operation = operation;
    request_activate(request, tag);
    request_adopt(request, &outcome);
    return OMPI_SUCCESS;
}

static int pml_isend_init(const void *buffer, size_t count, ompi_datatype_t *type, int rank,
                          int tag, mca_pml_base_send_mode_t mode, ompi_communicator_t *comm,
                          ompi_request_t **handle) {
    struct call call = {buffer, count, type, rank, tag, mode_of(mode), comm};
    return prepare(call, NULL, handle) ? OMPI_SUCCESS : OMPI_ERR_OUT_OF_RESOURCE;
}

/* The usual calls save no registers for the sake of these two. */
static NO_INLINE int any_recv(void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
                              ompi_communicator_t *comm, ompi_status_public_t *status) {
    return block((struct call){buffer, count, type, rank, tag, MODE_RECEIVE, comm}, NULL, status);
}

static NO_INLINE int any_irecv(void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
                               ompi_communicator_t *comm, ompi_request_t **handle) {
    return start((struct call){buffer, count, type, rank, tag, MODE_RECEIVE, comm}, NULL, handle);
}

static int pml_recv(void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
                    ompi_communicator_t *comm, ompi_status_public_t *status) {
    struct call call = {buffer, count, type, rank, tag, MODE_RECEIVE, comm};
    if (!is_usual_receive(call)) return any_recv(buffer, count, type, rank, tag, comm, status);
    struct transfer plain;
    describe_plainly(&plain, call);
    struct outcome outcome;
    tagweave_receive_usual(plain.base, plain.len, plain.address.comm, rank, tag, &outcome);
    return report(&outcome, comm, status);
}

static int pml_irecv(void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
                     ompi_communicator_t *comm, ompi_request_t **handle) {
    struct call call = {buffer, count, type, rank, tag, MODE_RECEIVE, comm};
    request_t *request = is_usual_receive(call) ? request_at_hand(comm) : NULL;
    if (OPAL_UNLIKELY(!request)) return any_irecv(buffer, count, type, rank, tag, comm, handle);
    request_activate(request, tag);
    *handle = &request->header;
    struct transfer plain;
    describe_plainly(&plain, call);
    tagweave_start_usual_receive(plain.base, plain.len, plain.address.comm, rank, tag,
                                 &request->ticket);
    return OMPI_SUCCESS;
}

static int pml_irecv_init(void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
                          ompi_communicator_t *comm, ompi_request_t **handle) {
    struct call call = {buffer, count, type, rank, tag, MODE_RECEIVE, comm};
    return prepare(call, NULL, handle) ? OMPI_SUCCESS : OMPI_ERR_OUT_OF_RESOURCE;
}

/* It blocks without `found`, and is a matched probe with `message`. */
static int probe(int rank, int tag, ompi_communicator_t *comm, int *found, ompi_message_t **message,
                 ompi_status_public_t *status) {
    struct outcome outcome;
    void *claimed = NULL;
    struct address address = {COMM_INDEX(comm), rank, tag};
    tagweave_probe(&address, !found, message ? &claimed : NULL, &outcome);
    if (found) *found = outcome.verdict == VERDICT_DONE;
    if (message) *message = MPI_MESSAGE_NULL;
    if (outcome.verdict != VERDICT_DONE) return error_class(outcome.verdict, address.comm);
    if (status != MPI_STATUS_IGNORE) set_status(status, &outcome);
    if (!message) return OMPI_SUCCESS;
    *message = ompi_message_alloc();
    if (!*message) return OMPI_ERR_OUT_OF_RESOURCE;
    OBJ_RETAIN(comm);
    (*message)->comm = comm;
    (*message)->req_ptr = claimed;
    (*message)->peer = outcome.source;
    (*message)->count = outcome.len;
    return OMPI_SUCCESS;
}

static int pml_probe(int rank, int tag, ompi_communicator_t *comm, ompi_status_public_t *status) {
    return probe(rank, tag, comm, NULL, NULL, status);
}

static int pml_iprobe(int rank, int tag, ompi_communicator_t *comm, int *found,
                      ompi_status_public_t *status) {
    return probe(rank, tag, comm, found, NULL, status);
}

static int pml_mprobe(int rank, int tag, ompi_communicator_t *comm, ompi_message_t **message,
                      ompi_status_public_t *status) {
    return probe(rank, tag, comm, NULL, message, status);
}

/* It blocks without `handle`. */
static int receive_claimed(void *buffer, size_t count, ompi_datatype_t *type,
                           ompi_message_t **message, ompi_request_t **handle,
                           ompi_status_public_t *status) {
    ompi_communicator_t *comm = (*message)->comm;
    void *claimed = (*message)->req_ptr;
    struct call call = {buffer, count, type, (*message)->peer, MPI_ANY_TAG, MODE_RECEIVE, comm};
    ompi_message_return(*message);
    *message = MPI_MESSAGE_NULL;
    int result = handle ? start(call, claimed, handle) : block(call, claimed, status);
    OBJ_RELEASE(comm);
    return result;
}

static int pml_mrecv(void *buffer, size_t count, ompi_datatype_t *type, ompi_message_t **message,
                     ompi_status_public_t *status) {
    return receive_claimed(buffer, count, type, message, NULL, status);
}

static int pml_imrecv(void *buffer, size_t count, ompi_datatype_t *type, ompi_message_t **message,
                      ompi_request_t **handle) {
    return receive_claimed(buffer, count, type, message, handle, MPI_STATUS_IGNORE);
}

void messages_open(mca_pml_base_module_t *module, const struct limits *limits) {
    wide_values = opal_datatype_long_double_complex.bdt_used;
#if HAS_SESSIONS
    if (&opal_datatype_float128_complex) wide_values |= opal_datatype_float128_complex.bdt_used;
    const char *accelerator =
        opal_accelerator_base_selected_component.base_version.mca_component_name;
    has_accelerator = strcmp(accelerator, "null") != 0;
#else
    has_accelerator = OPAL_CUDA_SUPPORT && opal_cuda_support;
#endif
    usual_types = has_accelerator || FAULT_TOLERANT ? 0 : OPAL_DATATYPE_FLAG_NO_GAPS;
    inject_limit = limits->inject;
    module->pml_send = pml_send;
    module->pml_isend = pml_isend;
    module->pml_isend_init = pml_isend_init;
    module->pml_recv = pml_recv;
    module->pml_irecv = pml_irecv;
    module->pml_irecv_init = pml_irecv_init;
    module->pml_probe = pml_probe;
    module->pml_iprobe = pml_iprobe;
    module->pml_mprobe = pml_mprobe;
    module->pml_improbe = probe;
    module->pml_mrecv = pml_mrecv;
    module->pml_imrecv = pml_imrecv;
}
