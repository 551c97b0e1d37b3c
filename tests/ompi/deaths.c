/* Rank 1 dies, under a launcher that lets the others live. */
#include "cases.h"

#include <mpi-ext.h>
#include <signal.h>

static void kill_rank_1(void) {
    MPI_Barrier(WORLD);
    if (rank != 1) return;
    pause_for(0.1);
    (void)raise(SIGKILL);
}

CASE(death_in_receive, a_receive_from_the_dead_aborts_the_job) {
    kill_rank_1();
    MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
}

CASE(death_in_wait, a_wait_for_the_dead_aborts_the_job) {
    MPI_Request requests[2];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    kill_rank_1();
    MPI_Irecv(NULL, 0, MPI_INT, rank, 0, WORLD, &requests[0]);
    MPI_Irecv(NULL, 0, MPI_INT, 1, 0, WORLD, &requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
}

CASE(death_in_send, a_large_send_to_the_dead_aborts_the_job) {
    unsigned char *bytes = pattern(LARGE, 0);
    kill_rank_1();
    MPI_Send(bytes, LARGE, MPI_BYTE, 1, 0, WORLD);
    free(bytes);
}

#ifdef MPIX_ERR_PROC_FAILED

/* Not a tag of exchange_on, whose any-source receives may still be running on another rank. */
enum { LAST_WORD = 6 };

static void check_that_operations_with_rank_1_fail(MPI_Comm comm, unsigned char *bytes) {
    MPI_Request request;
    int value;
    MPI_Irecv(&value, 1, MPI_INT, 1, LAST_WORD, comm, &request);
    CHECK(class_of(MPI_Ssend(bytes, LARGE, MPI_BYTE, 1, 0, comm)) == MPIX_ERR_PROC_FAILED);
    CHECK(MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS && value == 1);
    int error = MPI_Recv(&value, 1, MPI_INT, 1, LAST_WORD, comm, MPI_STATUS_IGNORE);
    CHECK(class_of(error) == MPIX_ERR_PROC_FAILED);
    CHECK(class_of(MPI_Probe(1, LAST_WORD, comm, MPI_STATUS_IGNORE)) == MPIX_ERR_PROC_FAILED);
    CHECK(MPI_Irecv(&value, 1, MPI_INT, 1, LAST_WORD, comm, &request) == MPI_SUCCESS);
    CHECK(class_of(MPI_Wait(&request, MPI_STATUS_IGNORE)) == MPIX_ERR_PROC_FAILED);
    error = MPI_Allreduce(MPI_IN_PLACE, bytes, LARGE, MPI_BYTE, MPI_BOR, comm);
    CHECK(class_of(error) == MPIX_ERR_PROC_FAILED);
}

static void check_that_any_source_waits_for_an_acknowledgement(MPI_Comm comm) {
    MPI_Request request;
    MPI_Status status;
    int error = MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 2, comm, &status);
    CHECK(class_of(error) == MPIX_ERR_PROC_FAILED);
    CHECK(class_of(MPI_Probe(MPI_ANY_SOURCE, 2, comm, &status)) == MPIX_ERR_PROC_FAILED);
    MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 2, comm, &request);
    CHECK(class_of(MPI_Wait(&request, &status)) == MPIX_ERR_PROC_FAILED_PENDING);
    MPIX_Comm_failure_ack(comm);
    MPI_Sendrecv(NULL, 0, MPI_INT, 2 - rank, 3, NULL, 0, MPI_INT, 2 - rank, 3, comm, &status);
    MPI_Send(NULL, 0, MPI_INT, 2 - rank, 2, comm);
    CHECK(MPI_Wait(&request, &status) == MPI_SUCCESS && status.MPI_SOURCE == 2 - rank);
}

CASE(recovery, survivors_see_the_death_and_revoke_agree_and_shrink) {
    MPI_Comm comm = forgiving(WORLD);
    MPI_Comm survivors;
    unsigned char *bytes = pattern(LARGE, 0);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    exchange_on(comm);
    for (int peer = 0; rank == 1 && peer < 3; peer += 2) {
        MPI_Send(&rank, 1, MPI_INT, peer, LAST_WORD, comm);
    }
    kill_rank_1();
    check_that_operations_with_rank_1_fail(comm, bytes);
    check_that_any_source_waits_for_an_acknowledgement(comm);

    MPI_Request requests[2];
    if (rank == 0) {
        MPI_Recv(NULL, 0, MPI_INT, 2, 4, comm, MPI_STATUS_IGNORE);
        MPIX_Comm_revoke(comm);
    } else {
        MPI_Issend(bytes, LARGE, MPI_BYTE, 0, 5, comm, &requests[0]);
        MPI_Irecv(NULL, 0, MPI_INT, 0, 5, comm, &requests[1]);
        MPI_Send(NULL, 0, MPI_INT, 0, 4, comm);
        CHECK(class_of(MPI_Wait(&requests[1], MPI_STATUS_IGNORE)) == MPIX_ERR_REVOKED);
        /* Rank 0 drops the message, which may complete it before the news comes. */
        int error = class_of(MPI_Wait(&requests[0], MPI_STATUS_IGNORE));
        CHECK(error == MPIX_ERR_REVOKED || error == MPI_SUCCESS);
    }
    int flags = rank == 0 ? 3 : 6;
    CHECK(MPIX_Comm_agree(comm, &flags) == MPI_SUCCESS && flags == 2);
    CHECK(MPIX_Comm_shrink(comm, &survivors) == MPI_SUCCESS);
    MPI_Comm_free(&comm);
    MPI_Comm_dup(survivors, &comm);
    MPI_Comm_size(comm, &size);
    CHECK(size == 2);
    exchange_on(comm);
    MPI_Comm_free(&comm);
    MPI_Comm_free(&survivors);
    free(bytes);
}

#endif
