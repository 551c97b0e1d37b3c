/* usage: cases SUITE|CASE */
#include "cases.h"

#include <time.h>

enum { MOST_CASES = 128 };

int rank, size, left, right;
char *program;

static struct {
    const char *suite, *name;
    void (*body)(void);
} cases[MOST_CASES];
static int case_count;
static const char *current;

void add_case(const char *suite, const char *name, void (*body)(void)) {
    CHECK(case_count < MOST_CASES);
    cases[case_count].suite = suite;
    cases[case_count].name = name;
    cases[case_count++].body = body;
}

void fail(const char *file, int line, const char *condition) {
    (void)fprintf(stderr, "rank %d: %s:%d: %s: not true: %s\n", rank, file, line, current,
                  condition);
    exit(1);
}

static unsigned char byte_at(size_t position, int seed) {
    return (unsigned char)(position % 251 + position / 4093 + (size_t)seed * 7);
}

unsigned char *pattern(size_t len, int seed) {
    unsigned char *bytes = malloc(len + 1);
    CHECK(bytes);
    for (size_t i = 0; i < len; i++) bytes[i] = byte_at(i, seed);
    return bytes;
}

bool has_pattern(const unsigned char *bytes, size_t len, int seed) {
    for (size_t i = 0; i < len; i++) {
        if (bytes[i] != byte_at(i, seed)) return false;
    }
    return true;
}

bool status_is(const MPI_Status *status, int source, int tag, int bytes) {
    int count;
    int cancelled;
    MPI_Get_count(status, MPI_BYTE, &count);
    MPI_Test_cancelled(status, &cancelled);
    return status->MPI_SOURCE == source && status->MPI_TAG == tag && count == bytes && !cancelled;
}

int class_of(int error) {
    MPI_Error_class(error, &error);
    return error;
}

MPI_Comm forgiving(MPI_Comm comm) {
    MPI_Comm_dup(comm, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    return comm;
}

void exchange_on(MPI_Comm comm) {
    int me;
    int peers;
    int inter;
    MPI_Comm_rank(comm, &me);
    MPI_Comm_test_inter(comm, &inter);
    (inter ? MPI_Comm_remote_size : MPI_Comm_size)(comm, &peers);
    for (int tag = 0; tag < 2; tag++) {
        int len = tag ? LARGE : 8;
        unsigned char *out = pattern(len, me);
        unsigned char *in = pattern(len, -1);
        MPI_Request *sends = calloc(peers, sizeof(MPI_Request));
        for (int peer = 0; peer < peers; peer++) {
            MPI_Isend(out, len, MPI_BYTE, peer, tag, comm, &sends[peer]);
        }
        int sum = 0;
        for (int i = 0; i < peers; i++) {
            MPI_Status status;
            CHECK(MPI_Recv(in, len, MPI_BYTE, MPI_ANY_SOURCE, tag, comm, &status) == MPI_SUCCESS);
            CHECK(status_is(&status, status.MPI_SOURCE, tag, len));
            CHECK(has_pattern(in, len, status.MPI_SOURCE));
            sum += status.MPI_SOURCE;
        }
        CHECK(sum == peers * (peers - 1) / 2);
        MPI_Waitall(peers, sends, MPI_STATUSES_IGNORE);
        free(sends), free(in), free(out);
    }
}

void pause_for(double seconds) {
    long nanoseconds = (long)(seconds * 1e9);
    nanosleep(&(struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000}, NULL);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    program = argv[0];
    bool world = strncmp(argv[1], "session", strlen("session")) != 0;
    if (world) {
        int provided;
        int wanted = strcmp(argv[1], "threads") == 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE;
        MPI_Init_thread(NULL, NULL, wanted, &provided);
        CHECK(provided >= wanted);
        MPI_Comm_rank(WORLD, &rank);
        MPI_Comm_size(WORLD, &size);
        left = (rank + size - 1) % size;
        right = (rank + 1) % size;
    }
    int passed = 0;
    for (int i = 0; i < case_count; i++) {
        if (strcmp(cases[i].suite, argv[1]) != 0 && strcmp(cases[i].name, argv[1]) != 0) continue;
        if (world && passed > 0) MPI_Barrier(WORLD);
        current = cases[i].name;
        if (rank == 0) printf("%s\n", current), (void)fflush(stdout);
        cases[i].body();
        passed++;
    }
    CHECK(passed > 0);
    printf("rank %d passed %d cases\n", rank, passed);
    (void)fflush(stdout);
    return world ? MPI_Finalize() : 0;
}
