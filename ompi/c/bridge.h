/* What the C bridge and the Rust logic offer each other. ompi/src/bridge.rs mirrors it. */
#ifndef TAGWEAVE_BRIDGE_H
#define TAGWEAVE_BRIDGE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct ompi_communicator_t;
struct ompi_group_t;
struct opal_convertor_t;

struct peer {
    uint32_t job, index;
};

struct job {
    struct peer me;
    uint32_t size, local_size, local_rank;
    bool fault_tolerant, verbose;
};

struct limits {
    uint32_t communicators;
    int32_t max_tag;
    bool extended_cids;
    size_t inject;
};

struct group {
    struct ompi_group_t *handle;
    uint32_t size;
};

struct communicator {
    uint32_t index, rank;
    struct group local, remote;
    /* The same on all members. It counts only if their indices may differ. */
    uint64_t extended_cid[2];
    bool has_global_index;
};

/* The other end of a message, with MPI's wildcards. */
struct address {
    uint32_t comm;
    int32_t rank, tag;
};

/* A convertor, and the stretch of the message that it has gone past already. */
struct cursor {
    struct opal_convertor_t *convertor;
    bool has_wide_values;
    size_t ahead_offset, ahead_len;
    void *block;
    uint8_t spare[64];
};

enum mode { MODE_STANDARD, MODE_SYNCHRONOUS, MODE_BUFFERED, MODE_RECEIVE };

struct transfer {
    struct address address;
    enum mode mode;
    /* `len` bytes of host memory at `base`, unless there is a cursor. */
    void *base;
    size_t len;
    struct cursor *cursor;
};

/* A request, as far as Rust knows it. */
struct ticket {
    uint32_t operation;
};

enum verdict {
    VERDICT_DONE,
    VERDICT_PENDING,
    VERDICT_TRUNCATED,
    VERDICT_CANCELLED,
    VERDICT_LOST,
    VERDICT_REVOKED,
    VERDICT_NO_BUFFER,
    VERDICT_BAD_ARGUMENT,
    VERDICT_FAILED,
};

struct outcome {
    enum verdict verdict;
    int32_t source, tag;
    struct peer lost;
    size_t len;
};

/* In Rust. One that answers false has said why on standard error. */

void tagweave_declare_parameters(void);
bool tagweave_open(const struct job *job, struct limits *limits);
bool tagweave_check_peer(struct peer peer);
void tagweave_finish_sends(void);
void tagweave_close(void);
bool tagweave_add_comm(const struct communicator *comm);
void tagweave_del_comm(uint32_t comm);
void tagweave_revoke(uint32_t comm, bool collectives_only);
void tagweave_note_failure(struct peer peer);
void tagweave_abort_for(struct peer lost);

/* A send answers whether it has succeeded, and has an outcome only if not. */
bool tagweave_send(const struct transfer *transfer, struct outcome *outcome);
void tagweave_receive(const struct transfer *transfer, void *claimed, struct outcome *outcome);
/* The end of a pending operation goes to bridge_succeed() or bridge_fail(), as soon as it has a
 * ticket. */
bool tagweave_start_send(const struct transfer *transfer, uint32_t *operation,
                         struct outcome *outcome);
void tagweave_adopt_send(struct ticket *ticket);
void tagweave_start_receive(const struct transfer *transfer, void *claimed, struct ticket *ticket);
void tagweave_cancel(struct ticket *ticket);
/* The usual calls: on host memory without gaps, with no wildcard and no fault tolerance. Their
 * arguments fit registers. The first completes a short standard send, or does nothing and answers
 * false. */
bool tagweave_inject(const void *base, size_t len, uint32_t comm, int rank, int tag);
void tagweave_receive_usual(void *base, size_t len, uint32_t comm, int rank, int tag,
                            struct outcome *outcome);
void tagweave_start_usual_receive(void *base, size_t len, uint32_t comm, int rank, int tag,
                                  struct ticket *ticket);
/* With `claimed`, the probe is a matched one. It is pending if it found nothing. */
void tagweave_probe(const struct address *address, bool blocking, void **claimed,
                    struct outcome *outcome);
int tagweave_progress(void);
void tagweave_wait(bool (*is_over)(void *wait), void *wait);

/* In C. */

void bridge_declare_parameter(const char *name, const char *preset, const char *help);
/* The value of a parameter that something has set, or null. Free it. */
char *bridge_parameter(const char *name);
bool bridge_publish(const char *key, const void *bytes, size_t len);
/* What a peer has published, or null. Free it. */
void *bridge_fetch(struct peer peer, const char *key, size_t *len);
bool bridge_is_on_this_node(struct peer peer);
struct peer bridge_member(struct ompi_group_t *group, uint32_t rank);
bool bridge_has_unacknowledged_failure(uint32_t comm);
void bridge_report_failure(struct peer peer);
_Noreturn void bridge_abort(void);
/* Gives the other components a turn. Says whether one of them must be polled without a pause. */
bool bridge_progress_others(bool may_yield);

void bridge_succeed(struct ticket *ticket, int source, int tag, size_t len);
/* The same, unless that could call back into the layer. */
bool bridge_try_succeed(struct ticket *ticket, int source, int tag, size_t len);
void bridge_fail(struct ticket *ticket, const struct outcome *outcome);
void *bridge_buffer_take(size_t len);
void bridge_buffer_return(void *buffer);
/* Goes to `offset`, or to the start of the value that a packing convertor cannot split there. */
size_t bridge_seek(struct opal_convertor_t *convertor, size_t offset);
size_t bridge_pack(struct opal_convertor_t *convertor, void *piece, size_t len);
void *bridge_next_block(struct opal_convertor_t *convertor, size_t *len);
void bridge_unpack(struct opal_convertor_t *convertor, const void *piece, size_t len);

#endif
