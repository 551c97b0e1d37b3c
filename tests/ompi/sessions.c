/* MPI Sessions, whose communicators have a different index in each member. */
#include "cases.h"

#ifdef MPI_SESSION_NULL

static MPI_Session open_session(MPI_Group *everyone) {
    MPI_Session session;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", everyone);
    MPI_Group_rank(*everyone, &rank);
    MPI_Group_size(*everyone, &size);
    return session;
}

static MPI_Comm create(MPI_Group group, const char *tag) {
    MPI_Comm comm;
    MPI_Comm_create_from_group(group, tag, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    return comm;
}

CASE(sessions, members_with_different_indices_understand_each_other) {
    MPI_Group everyone;
    MPI_Group sides[2];
    MPI_Session session = open_session(&everyone);
    MPI_Group_incl(everyone, 1, (int[]){0}, &sides[0]);
    MPI_Group_excl(everyone, 1, (int[]){0}, &sides[1]);
    int own = rank > 0;
    /* One side uses up more indices than the other. */
    MPI_Comm comms[7] = {create(sides[own], own ? "rest" : "first"), MPI_COMM_NULL};
    if (own) comms[1] = create(sides[own], "rest again");
    comms[2] = create(everyone, "all");
    comms[3] = create(everyone, "all again");
    MPI_Comm_dup(comms[2], &comms[4]);
    MPI_Comm_split(comms[3], rank % 2, 0, &comms[5]);
    MPI_Intercomm_create_from_groups(sides[own], 0, sides[!own], 0, "across", MPI_INFO_NULL,
                                     MPI_ERRORS_ARE_FATAL, &comms[6]);
    for (int i = 0; i < COUNT(comms); i++) {
        if (comms[i] != MPI_COMM_NULL) exchange_on(comms[i]);
    }
    for (int i = 2; i <= 4; i++) MPI_Send(&i, 1, MPI_INT, (rank + 1) % size, 0, comms[i]);
    for (int i = 4; i >= 2; i--) {
        int value;
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 0, comms[i], MPI_STATUS_IGNORE);
        CHECK(value == i);
    }
    for (int i = 0; i < COUNT(comms); i++) {
        if (comms[i] != MPI_COMM_NULL) MPI_Comm_free(&comms[i]);
    }
    MPI_Group_free(&sides[0]), MPI_Group_free(&sides[1]), MPI_Group_free(&everyone);
    MPI_Session_finalize(&session);
}

CASE(sessions, a_session_may_follow_the_end_of_the_last) {
    /* Starting over while other ranks still finalize can hang in PMIx, with any PML. */
    pause_for(1);
    MPI_Group everyone;
    MPI_Session session = open_session(&everyone);
    MPI_Comm comm = create(everyone, "later");
    exchange_on(comm);
    MPI_Comm_free(&comm);
    MPI_Group_free(&everyone);
    MPI_Session_finalize(&session);
}

CASE(session_endings, a_rank_that_leaves_early_loses_nothing_and_fails_nobody) {
    MPI_Group everyone;
    MPI_Session session = open_session(&everyone);
    MPI_Comm comm = create(everyone, "all");
    unsigned char *bytes = pattern(LARGE, rank);
    MPI_Request request;
    if (rank == 1) {
        MPI_Isend(bytes, LARGE, MPI_BYTE, 0, 1, comm, &request);
        MPI_Request_free(&request);
    } else {
        MPI_Status status;
        int flag;
        MPI_Irecv(NULL, 0, MPI_BYTE, 1, 2, comm, &request);
        pause_for(0.2);
        MPI_Recv(bytes, LARGE, MPI_BYTE, 1, 1, comm, &status);
        CHECK(has_pattern(bytes, LARGE, 1));
        for (int i = 0; i < 50; i++, pause_for(0.01)) MPI_Iprobe(0, 0, comm, &flag, &status);
        MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        MPI_Test_cancelled(&status, &flag);
        CHECK(flag);
    }
    MPI_Comm_free(&comm);
    MPI_Group_free(&everyone);
    MPI_Session_finalize(&session);
    free(bytes);
}

#endif
