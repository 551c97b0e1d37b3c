/* Sends, receives, probes and requests. */
#include "cases.h"

#include <sys/mman.h>

static const int LENGTHS[] = {0, 1, 9, 4095, 4097, 70001, LARGE + 3};

typedef int blocking_send(const void *, int, MPI_Datatype, int, int, MPI_Comm);
typedef int request_send(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

static void detach_buffer(void) {
    void *buffer;
    int len;
    MPI_Buffer_detach((void *)&buffer, &len);
    free(buffer);
}

CASE(core, every_mode_and_form_delivers_every_length) {
    blocking_send *blocking[] = {MPI_Send, MPI_Ssend, MPI_Bsend, MPI_Rsend};
    request_send *immediate[] = {MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Irsend};
    request_send *persistent[] = {MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init, MPI_Rsend_init};
    MPI_Buffer_attach(malloc((size_t)4 * LARGE), 4 * LARGE);
    for (int tag = 0; tag < 12 * COUNT(LENGTHS); tag++) {
        int mode = tag % 4;
        int form = tag / 4 % 3;
        int len = LENGTHS[tag / 12];
        unsigned char *out = pattern(len, rank + tag);
        unsigned char *in = pattern(len + 1, -1);
        unsigned char guard = in[len];
        MPI_Request send = MPI_REQUEST_NULL;
        MPI_Request receive;
        MPI_Status status;
        MPI_Irecv(in, len + 1, MPI_BYTE, left, MPI_ANY_TAG, WORLD, &receive);
        MPI_Barrier(WORLD);
        if (form == 0) blocking[mode](out, len, MPI_BYTE, right, tag, WORLD);
        if (form == 1) immediate[mode](out, len, MPI_BYTE, right, tag, WORLD, &send);
        if (form == 2) persistent[mode](out, len, MPI_BYTE, right, tag, WORLD, &send);
        if (form == 2) MPI_Start(&send);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        CHECK((send == MPI_REQUEST_NULL) == (form != 2));
        if (form == 2) MPI_Request_free(&send);
        memset(out, 0, len);
        MPI_Wait(&receive, &status);
        CHECK(status_is(&status, left, tag, len) && has_pattern(in, len, left + tag));
        CHECK(in[len] == guard);
        free(in), free(out);
    }
    detach_buffer();
}

CASE(core, a_synchronous_send_waits_for_its_receive) {
    MPI_Request request;
    int done;
    int value;
    MPI_Issend(&rank, 1, MPI_INT, right, 1, WORLD, &request);
    MPI_Probe(left, 1, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    CHECK(!done);
    MPI_Barrier(WORLD);
    MPI_Recv(&value, 1, MPI_INT, left, 1, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(value == left);
}

CASE(core, a_buffered_send_is_local_and_needs_room) {
    MPI_Comm comm = forgiving(WORLD);
    unsigned char *bytes = pattern(LARGE, rank);
    CHECK(class_of(MPI_Bsend(bytes, LARGE, MPI_BYTE, right, 1, comm)) == MPI_ERR_BUFFER);
    MPI_Buffer_attach(malloc(LARGE + MPI_BSEND_OVERHEAD), LARGE + MPI_BSEND_OVERHEAD);
    CHECK(MPI_Bsend(bytes, LARGE, MPI_BYTE, right, 1, comm) == MPI_SUCCESS);
    memset(bytes, 0, LARGE);
    MPI_Recv(bytes, LARGE, MPI_BYTE, left, 1, comm, MPI_STATUS_IGNORE);
    CHECK(has_pattern(bytes, LARGE, left));
    detach_buffer();
    free(bytes);
    MPI_Comm_free(&comm);
}

CASE(core, persistent_requests_start_again_and_again) {
    int out;
    int in;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Recv_init(&in, 1, MPI_INT, MPI_ANY_SOURCE, 5, WORLD, &requests[0]);
    MPI_Send_init(&out, 1, MPI_INT, right, 5, WORLD, &requests[1]);
    for (out = 0; out < 200; out++) {
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, out % 2 ? statuses : MPI_STATUSES_IGNORE);
        CHECK(in == out && (out % 2 == 0 || status_is(&statuses[0], left, 5, sizeof in)));
    }
    MPI_Wait(&requests[0], statuses);
    CHECK(status_is(statuses, MPI_ANY_SOURCE, MPI_ANY_TAG, 0));
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);
}

CASE(core, order_holds_across_lengths_and_up_to_the_largest_tag) {
    int *largest;
    int found;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, (void *)&largest, &found);
    CHECK(found && *largest >= 32767);
    unsigned char *out = pattern((size_t)2 * LARGE, rank);
    unsigned char *in = malloc((size_t)2 * LARGE);
    MPI_Request sends[COUNT(LENGTHS) * 3];
    for (int i = 0; i < COUNT(sends); i++) {
        MPI_Isend(out, LENGTHS[i % COUNT(LENGTHS)], MPI_BYTE, right, *largest - i, WORLD,
                  &sends[i]);
    }
    for (int i = 0; i < COUNT(sends); i++) {
        MPI_Status status;
        int len = LENGTHS[i % COUNT(LENGTHS)];
        MPI_Recv(in, 2 * LARGE, MPI_BYTE, i % 2 ? left : MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD,
                 &status);
        CHECK(status_is(&status, left, *largest - i, len) && has_pattern(in, len, left));
    }
    MPI_Waitall(COUNT(sends), sends, MPI_STATUSES_IGNORE);
    free(in), free(out);
}

CASE(core, truncation_is_reported_and_completes_the_sender) {
    MPI_Comm comm = forgiving(WORLD);
    for (int i = 2; i < 2 * COUNT(LENGTHS); i++) {
        int len = LENGTHS[i / 2];
        unsigned char *out = pattern(len, 1);
        unsigned char *in = pattern(len, 2);
        unsigned char guard = in[len / 2];
        MPI_Request requests[2];
        MPI_Status statuses[2];
        MPI_Issend(out, len, MPI_BYTE, right, i, comm, &requests[1]);
        if (i % 2) {
            int error = MPI_Recv(in, len / 2, MPI_BYTE, left, i, comm, statuses);
            CHECK(class_of(error) == MPI_ERR_TRUNCATE);
        } else {
            MPI_Irecv(in, len / 2, MPI_BYTE, left, i, comm, &requests[0]);
            CHECK(MPI_Waitall(2, requests, statuses) != MPI_SUCCESS);
            CHECK(class_of(statuses[0].MPI_ERROR) == MPI_ERR_TRUNCATE);
        }
        CHECK(status_is(statuses, left, i, len / 2) && in[len / 2] == guard);
        CHECK(MPI_Wait(&requests[1], MPI_STATUS_IGNORE) == MPI_SUCCESS);
        free(in), free(out);
    }
    MPI_Comm_free(&comm);
}

CASE(core, probes_see_messages_and_matched_ones_take_them) {
    unsigned char *out = pattern(LARGE, rank);
    unsigned char *in = malloc(LARGE);
    MPI_Request requests[4];
    MPI_Message large;
    MPI_Message small;
    MPI_Status status;
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, 7, WORLD, &found, &status);
    CHECK(!found);
    MPI_Isend(out, LARGE, MPI_BYTE, right, 1, WORLD, &requests[0]);
    MPI_Isend(out, 10, MPI_BYTE, right, 1, WORLD, &requests[1]);
    MPI_Isend(out, 20, MPI_BYTE, right, 1, WORLD, &requests[2]);
    for (found = 0; !found;) MPI_Iprobe(left, MPI_ANY_TAG, WORLD, &found, &status);
    CHECK(status_is(&status, left, 1, LARGE));
    MPI_Mprobe(MPI_ANY_SOURCE, 1, WORLD, &large, &status);
    CHECK(status_is(&status, left, 1, LARGE));
    for (found = 0; !found;) MPI_Improbe(left, 1, WORLD, &found, &small, &status);
    MPI_Recv(in, LARGE, MPI_BYTE, left, 1, WORLD, &status);
    CHECK(status_is(&status, left, 1, 20));
    MPI_Mrecv(in, LARGE, MPI_BYTE, &small, &status);
    CHECK(status_is(&status, left, 1, 10) && small == MPI_MESSAGE_NULL);
    MPI_Imrecv(in, LARGE, MPI_BYTE, &large, &requests[3]);
    MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
    CHECK(has_pattern(in, LARGE, left));
    free(in), free(out);
}

CASE(core, a_cancelled_receive_leaves_its_message_to_the_next) {
    for (int round = 0; round < 200; round++) {
        int value = -1;
        int cancelled;
        MPI_Request request;
        MPI_Status status;
        bool races = round > 0;
        MPI_Irecv(&value, 1, MPI_INT, left, round, WORLD, &request);
        if (races) MPI_Send(&round, 1, MPI_INT, right, round, WORLD);
        if (round % 2) MPI_Request_get_status(request, &cancelled, MPI_STATUS_IGNORE);
        MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        MPI_Test_cancelled(&status, &cancelled);
        CHECK(cancelled ? value == -1 : races);
        if (cancelled && races) MPI_Recv(&value, 1, MPI_INT, left, round, WORLD, &status);
        CHECK(!races || value == round);
    }
}

CASE(core, an_operation_outlives_its_request_and_its_communicator) {
    MPI_Comm comm = forgiving(WORLD);
    unsigned char *out = pattern(LARGE, rank);
    unsigned char *in = malloc(LARGE);
    MPI_Request send;
    MPI_Request receive;
    MPI_Isend(out, LARGE, MPI_BYTE, right, 1, comm, &send);
    MPI_Request_free(&send);
    MPI_Irecv(in, LARGE, MPI_BYTE, left, 1, comm, &receive);
    MPI_Comm_free(&comm);
    MPI_Wait(&receive, MPI_STATUS_IGNORE);
    CHECK(has_pattern(in, LARGE, left));
    MPI_Barrier(WORLD);
    free(in), free(out);
}

CASE(core, any_and_some_return_each_request_once_even_beside_foreign_ones) {
    for (int round = 0; round < 4; round++) {
        enum { RECEIVES = 16 };
        int values[RECEIVES];
        int indices[RECEIVES + 2];
        MPI_Request requests[RECEIVES + 2] = {[RECEIVES] = MPI_REQUEST_NULL, MPI_REQUEST_NULL};
        for (int i = 0; i < RECEIVES; i++) {
            MPI_Irecv(&values[i], 1, MPI_INT, left, i, WORLD, &requests[i]);
        }
        if (round / 2) MPI_Ibarrier(WORLD, &requests[RECEIVES]);
        for (int i = RECEIVES - 1; i >= 0; i--) MPI_Send(&i, 1, MPI_INT, right, i, WORLD);
        int total = 0;
        for (;;) {
            int done = 1;
            if (round % 2) {
                MPI_Waitsome(COUNT(requests), requests, &done, indices, MPI_STATUSES_IGNORE);
            } else {
                MPI_Waitany(COUNT(requests), requests, indices, MPI_STATUS_IGNORE);
            }
            if (done == MPI_UNDEFINED || indices[0] == MPI_UNDEFINED) break;
            for (int i = 0; i < done; i++) {
                CHECK(indices[i] == RECEIVES || values[indices[i]] == indices[i]);
            }
            total += done;
        }
        CHECK(total == RECEIVES + round / 2);
    }
}

CASE(core, a_blocked_receive_lets_other_components_progress) {
    MPI_Request barrier;
    int sum = 0;
    MPI_Iallreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD, &barrier);
    if (rank > 0) MPI_Recv(NULL, 0, MPI_INT, left, 1, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&barrier, MPI_STATUS_IGNORE);
    if (right > 0) MPI_Send(NULL, 0, MPI_INT, right, 1, WORLD);
    CHECK(sum == size * (size - 1) / 2);
}

enum { WINDOW = 16 * LARGE, WINDOWS = 128 };

/* Two gibibytes that are one window over and over, so that they cost little, and then a tail. */
static unsigned char *map_huge(size_t len) {
    const int access = PROT_READ | PROT_WRITE;
    unsigned char *bytes = mmap(NULL, len, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int window = memfd_create("window", 0);
    CHECK(bytes != MAP_FAILED && ftruncate(window, WINDOW) == 0);
    for (size_t i = 0; i < WINDOWS; i++) {
        CHECK(mmap(bytes + i * WINDOW, WINDOW, access, MAP_SHARED | MAP_FIXED, window, 0) !=
              MAP_FAILED);
    }
    close(window);
    return bytes;
}

CASE(huge, a_message_over_two_gibibytes_arrives) {
    const size_t tail = (size_t)WINDOWS * WINDOW;
    const int blocks = (int)(tail / LARGE) + 1;
    unsigned char *bytes = map_huge(tail + LARGE);
    unsigned char *sample = pattern(WINDOW + 1, 1);
    MPI_Datatype block;
    MPI_Status status;
    MPI_Count len;
    MPI_Type_contiguous(LARGE, MPI_BYTE, &block);
    MPI_Type_commit(&block);
    if (rank == 0) {
        memcpy(bytes, sample + 1, WINDOW);
        memcpy(bytes + tail, sample, LARGE);
        MPI_Send(bytes, blocks, block, 1, 0, WORLD);
    } else {
        MPI_Recv(bytes, blocks, block, 0, 0, WORLD, &status);
        MPI_Get_elements_x(&status, block, &len);
        CHECK(len == (MPI_Count)(tail + LARGE));
        CHECK(memcmp(bytes, sample + 1, WINDOW) == 0 && has_pattern(bytes + tail, LARGE, 1));
    }
    MPI_Barrier(WORLD);
    MPI_Type_free(&block);
    munmap(bytes, tail + LARGE);
    free(sample);
}
