/* What Open MPI builds on the PML: communicators, collectives, windows, files and new processes. */
#include "cases.h"

#include <pthread.h>
#include <time.h>

CASE(core, communicators_keep_their_messages_apart_as_indices_are_reused) {
    for (int round = 0; round < 50; round++) {
        MPI_Comm comms[2];
        int value;
        MPI_Comm_dup(WORLD, &comms[0]);
        MPI_Comm_split(WORLD, 0, -rank, &comms[1]);
        MPI_Send(&round, 1, MPI_INT, right, 1, comms[0]);
        MPI_Send(&(int){-round}, 1, MPI_INT, size - 1 - right, 1, comms[1]);
        MPI_Recv(&value, 1, MPI_INT, size - 1 - left, MPI_ANY_TAG, comms[1], MPI_STATUS_IGNORE);
        CHECK(value == -round);
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 1, comms[0], MPI_STATUS_IGNORE);
        CHECK(value == round);
        MPI_Comm_free(&comms[0]);
        MPI_Comm_free(&comms[1]);
    }
    exchange_on(MPI_COMM_SELF);
}

static void exchange_across_and_merged(MPI_Comm inter) {
    MPI_Comm merged;
    exchange_on(inter);
    MPI_Intercomm_merge(inter, 0, &merged);
    exchange_on(merged);
    MPI_Comm_free(&merged);
}

CASE(core, an_intercommunicator_joins_sides_of_different_size) {
    MPI_Comm side;
    MPI_Comm inter;
    MPI_Comm_split(WORLD, rank > 0, 0, &side);
    MPI_Intercomm_create(side, 0, WORLD, rank == 0, 1, &inter);
    exchange_across_and_merged(inter);
    MPI_Comm_free(&inter);
    MPI_Comm_free(&side);
}

static void check_neighbourhood(void) {
    MPI_Comm ring;
    MPI_Request request;
    int heard[2];
    MPI_Cart_create(WORLD, 1, &size, &(int){true}, false, &ring);
    MPI_Neighbor_allgather(&rank, 1, MPI_INT, heard, 1, MPI_INT, ring);
    CHECK(heard[0] == left && heard[1] == right);
    MPI_Ineighbor_allgather(&(int){-rank}, 1, MPI_INT, heard, 1, MPI_INT, ring, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(heard[0] == -left && heard[1] == -right);
    MPI_Comm_free(&ring);
}

CASE(core, collectives_work_and_no_wildcard_takes_their_messages) {
    MPI_Request wildcard;
    MPI_Status status;
    MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &wildcard);
    unsigned char *bytes = pattern(LARGE, rank);
    MPI_Bcast(bytes, LARGE, MPI_BYTE, 1, WORLD);
    CHECK(has_pattern(bytes, LARGE, 1));
    int *numbers = (int *)bytes;
    for (int i = 0; i < LARGE / 4; i++) numbers[i] = i + rank;
    MPI_Allreduce(MPI_IN_PLACE, numbers, LARGE / 4, MPI_INT, MPI_MAX, WORLD);
    MPI_Alltoall(MPI_IN_PLACE, 0, MPI_INT, numbers, 1000, MPI_INT, WORLD);
    for (int i = 0; i < 1000 * size; i++) CHECK(numbers[i] == 1000 * rank + i % 1000 + size - 1);
    check_neighbourhood();
    MPI_Send(NULL, 0, MPI_INT, right, 3, WORLD);
    MPI_Wait(&wildcard, &status);
    CHECK(status_is(&status, left, 3, 0));
    free(bytes);
}

CASE(tags, a_million_non_blocking_collectives_fit_any_tag_layout) {
    enum { AT_ONCE = 50 };
    for (int first = 0; first < 1000000; first += AT_ONCE) {
        int values[AT_ONCE];
        MPI_Request requests[AT_ONCE];
        for (int i = 0; i < AT_ONCE; i++) {
            values[i] = rank == i % size ? first + i : -1;
            MPI_Ibcast(&values[i], 1, MPI_INT, i % size, WORLD, &requests[i]);
        }
        MPI_Waitall(AT_ONCE, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < AT_ONCE; i++) CHECK(values[i] == first + i);
    }
    check_neighbourhood();
}

/* With `osc pt2pt` this runs on the PML's completion callbacks. */
CASE(windows, one_sided_calls_work_while_their_target_is_blocked) {
    unsigned char *exposed = calloc(LARGE, 1);
    unsigned char *out = pattern(LARGE, rank);
    MPI_Win window;
    MPI_Win_create(exposed, LARGE, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(out, LARGE, MPI_BYTE, right, 0, LARGE, MPI_BYTE, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    CHECK(has_pattern(exposed, LARGE, left));
    memset(exposed, 0, sizeof(int));
    MPI_Barrier(WORLD);
    for (int i = 0; rank > 0 && i < 100; i++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Accumulate(&(int){1}, 1, MPI_INT, 0, 0, 1, MPI_INT, MPI_SUM, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Barrier(WORLD);
    MPI_Win_free(&window);
    CHECK(rank > 0 || *(int *)exposed == 100 * (size - 1));
    free(out), free(exposed);
}

/* osc/pt2pt tells the two kinds of epoch apart by the tag in the status of its reply. */
CASE(windows, replies_are_counted_in_both_kinds_of_epoch) {
    unsigned char *exposed = pattern(LARGE, rank);
    unsigned char *in = malloc(LARGE);
    MPI_Win window;
    MPI_Win_create(exposed, LARGE, 1, MPI_INFO_NULL, WORLD, &window);
    for (int round = 0; round < 4; round++) {
        int len = round % 2 ? LARGE : 8;
        bool passive = round < 2;
        memset(in, 0, len);
        passive ? MPI_Win_lock(MPI_LOCK_SHARED, right, 0, window) : MPI_Win_fence(0, window);
        MPI_Get_accumulate(NULL, 0, MPI_BYTE, in, len, MPI_BYTE, right, 0, len, MPI_BYTE, MPI_NO_OP,
                           window);
        passive ? MPI_Win_unlock(right, window) : MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        CHECK(has_pattern(in, len, right));
        MPI_Barrier(WORLD);
    }
    MPI_Win_free(&window);
    free(in), free(exposed);
}

CASE(core, a_file_is_written_and_read_together) {
    MPI_File file;
    unsigned char *bytes = pattern(LARGE, rank);
    int mode = MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE;
    CHECK(MPI_File_open(WORLD, "shared-file", mode, MPI_INFO_NULL, &file) == MPI_SUCCESS);
    MPI_File_write_at_all(file, (MPI_Offset)rank * LARGE, bytes, LARGE, MPI_BYTE,
                          MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    MPI_File_read_at_all(file, (MPI_Offset)left * LARGE, bytes, LARGE, MPI_BYTE, MPI_STATUS_IGNORE);
    CHECK(has_pattern(bytes, LARGE, left));
    MPI_File_close(&file);
    free(bytes);
}

/* Parents and children meet by spawn, part, and meet again by connect and accept. */
CASE(spawn, processes_that_come_later_are_reached) {
    MPI_Comm inter;
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm_get_parent(&inter);
    bool parent = inter == MPI_COMM_NULL;
    if (parent) {
        MPI_Comm_spawn(program, (char *[]){"spawn", NULL}, 2, MPI_INFO_NULL, 0, WORLD, &inter,
                       MPI_ERRCODES_IGNORE);
    }
    exchange_across_and_merged(inter);
    if (parent && rank == 0) MPI_Open_port(MPI_INFO_NULL, port);
    int own_root = rank == 0 ? MPI_ROOT : MPI_PROC_NULL;
    MPI_Bcast(port, sizeof port, MPI_CHAR, parent ? own_root : 0, inter);
    MPI_Comm_disconnect(&inter);
    (parent ? MPI_Comm_accept : MPI_Comm_connect)(port, MPI_INFO_NULL, 0, WORLD, &inter);
    exchange_on(inter);
    MPI_Comm_disconnect(&inter);
    /* The children's exit is no failure. */
    if (parent) pause_for(0.3);
    exchange_on(WORLD);
}

static void *converse(void *argument) {
    int tag = *(int *)argument;
    unsigned char *out = pattern(LARGE, tag);
    unsigned char *in = malloc(LARGE);
    for (int round = 0; round < 300; round++) {
        int len = round % 50 == 49 ? LARGE : round;
        MPI_Request requests[2];
        MPI_Message message;
        MPI_Status statuses[2];
        (round % 5 ? MPI_Isend : MPI_Issend)(out, len, MPI_BYTE, right, tag, WORLD, &requests[1]);
        if (round % 3 == 0) MPI_Request_free(&requests[1]);
        if (round % 2) {
            MPI_Irecv(in, len, MPI_BYTE, left, tag, WORLD, &requests[0]);
        } else {
            MPI_Mprobe(MPI_ANY_SOURCE, tag, WORLD, &message, MPI_STATUS_IGNORE);
            MPI_Imrecv(in, len, MPI_BYTE, &message, &requests[0]);
        }
        MPI_Waitall(2, requests, statuses);
        CHECK(status_is(statuses, left, tag, len) && has_pattern(in, len, tag));
    }
    free(in);
    return out;
}

CASE(threads, threads_share_a_communicator) {
    int tags[] = {1, 2, 3, 4};
    pthread_t threads[COUNT(tags)];
    void *buffers[COUNT(tags)];
    for (int i = 0; i < COUNT(tags); i++) pthread_create(&threads[i], NULL, converse, &tags[i]);
    for (int i = 0; i < COUNT(tags); i++) pthread_join(threads[i], &buffers[i]);
    MPI_Barrier(WORLD);
    for (int i = 0; i < COUNT(tags); i++) free(buffers[i]);
}

static double processor_seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}

CASE(idle, long_waits_leave_the_processor_to_others) {
    const double pause = 0.3;
    for (int tag = 0; tag < 4; tag++) {
        MPI_Request request = MPI_REQUEST_NULL;
        MPI_Barrier(WORLD);
        if (rank == 0) {
            pause_for(pause);
            MPI_Send(NULL, 0, MPI_INT, 1, tag, WORLD);
            continue;
        }
        double before = processor_seconds();
        if (tag == 0) MPI_Probe(0, tag, WORLD, MPI_STATUS_IGNORE);
        if (tag <= 1) MPI_Recv(NULL, 0, MPI_INT, 0, tag, WORLD, MPI_STATUS_IGNORE);
        if (tag >= 2) MPI_Irecv(NULL, 0, MPI_INT, 0, tag, WORLD, &request);
        if (tag == 2) MPI_Waitany(1, &request, &(int){0}, MPI_STATUS_IGNORE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        double share = (processor_seconds() - before) / pause;
        printf("wait %d used %.1f%% of a core\n", tag, 100 * share);
        CHECK(share < 0.1);
    }
}
