/* Times point-to-point patterns in plain MPI, so that any PML can run them.
 *
 * usage: workloads NAME:ARGUMENT...
 * Prints "NAME:ARGUMENT MICROSECONDS us" for each: the median time of one operation. Ranks 0 and 1
 * do the work and any others wait, except in the collectives.
 */
#include <mpi.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ARENA = 128 << 20, WINDOW = 64, DEEPEST = 16384, SAMPLES = 5, SIGNAL = DEEPEST };
enum { TURNS = 200 };

static int rank, size;
static char *source, *target;
static MPI_Request requests[DEEPEST];
static MPI_Comm pair;

static void signal_from(int sender) {
    if (rank == sender) {
        MPI_Send(NULL, 0, MPI_BYTE, 1 - rank, SIGNAL, pair);
    } else {
        MPI_Recv(NULL, 0, MPI_BYTE, 1 - rank, SIGNAL, pair, MPI_STATUS_IGNORE);
    }
}

typedef int send_function(const void *, int, MPI_Datatype, int, int, MPI_Comm);

static int bounce(char *ball, int count, MPI_Datatype type, send_function *send, bool probe) {
    for (int turn = 0; turn < 2; turn++) {
        if (turn == rank) {
            send(ball, count, type, 1 - rank, 0, pair);
            continue;
        }
        if (probe) {
            MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, pair, MPI_STATUS_IGNORE);
        }
        MPI_Recv(ball, count, type, 1 - rank, 0, pair, MPI_STATUS_IGNORE);
    }
    return 2;
}

/* Each workload does one round and returns how many operations that was. */

static int latency(int bytes) {
    return bounce(target, bytes, MPI_BYTE, MPI_Send, false);
}

static int unaligned(int bytes) {
    return bounce(target + 3, bytes, MPI_BYTE, MPI_Send, false);
}

static int synchronous(int bytes) {
    return bounce(target, bytes, MPI_BYTE, MPI_Ssend, false);
}

static int probed(int bytes) {
    return bounce(target, bytes, MPI_BYTE, MPI_Send, true);
}

/* The buffer moves through more memory than any cache holds. */
static int cold(int bytes) {
    static size_t offset;
    offset = (offset + (size_t)bytes + 8192) % (size_t)(ARENA - bytes) & ~(size_t)63;
    return bounce(target + offset, bytes, MPI_BYTE, MPI_Send, false);
}

/* Every other double. */
static int strided(int bytes) {
    static MPI_Datatype column;
    static int made_for;
    if (made_for != bytes) {
        MPI_Type_vector(bytes / 8, 1, 2, MPI_DOUBLE, &column);
        MPI_Type_commit(&column);
        made_for = bytes;
    }
    return bounce(target, 1, column, MPI_Send, false);
}

static int stream(int bytes) {
    int window = ARENA / 2 / bytes < WINDOW ? ARENA / 2 / bytes : WINDOW;
    for (size_t at = 0; at < (size_t)window; at++) {
        if (rank == 0) {
            MPI_Isend(source + at * bytes, bytes, MPI_BYTE, 1, 0, pair, &requests[at]);
        } else {
            MPI_Irecv(target + at * bytes, bytes, MPI_BYTE, 0, 0, pair, &requests[at]);
        }
    }
    MPI_Waitall(window, requests, MPI_STATUSES_IGNORE);
    signal_from(1);
    return window;
}

static int persistent(int bytes) {
    static MPI_Request standing[WINDOW];
    static int made_for;
    for (size_t at = 0; made_for != bytes && at < WINDOW; at++) {
        if (rank == 0) {
            MPI_Send_init(source + at * bytes, bytes, MPI_BYTE, 1, 0, pair, &standing[at]);
        } else {
            MPI_Recv_init(target + at * bytes, bytes, MPI_BYTE, 0, 0, pair, &standing[at]);
        }
    }
    made_for = bytes;
    MPI_Startall(WINDOW, standing);
    MPI_Waitall(WINDOW, standing, MPI_STATUSES_IGNORE);
    signal_from(1);
    return WINDOW;
}

/* A halo exchange whose data is written before it leaves, and read after it has come. */
static int halo(int bytes) {
    static volatile char sum;
    memset(source, sum, bytes);
    MPI_Sendrecv(source, bytes, MPI_BYTE, 1 - rank, 0, target, bytes, MPI_BYTE, 1 - rank, 0, pair,
                 MPI_STATUS_IGNORE);
    for (int at = 0; at < bytes; at += 64) {
        sum = (char)(sum + target[at]);
    }
    return 1;
}

/* The sender computes for a millisecond after MPI_Isend. With full overlap a round takes no more.
 */
static int overlap(int bytes) {
    if (rank == 0) {
        MPI_Isend(source, bytes, MPI_BYTE, 1, 0, pair, requests);
        for (double end = MPI_Wtime() + 1e-3; MPI_Wtime() < end;) {
        }
        MPI_Wait(requests, MPI_STATUS_IGNORE);
    } else {
        MPI_Recv(target, bytes, MPI_BYTE, 0, 0, pair, MPI_STATUS_IGNORE);
    }
    signal_from(1);
    return 1;
}

/* Receives wait, every `wild`th from any source, and their messages come last first. */
static int reversed(int depth, int wild) {
    for (int tag = 0; rank == 1 && tag < depth; tag++) {
        MPI_Irecv(target + tag, 1, MPI_BYTE, tag % wild == 1 ? MPI_ANY_SOURCE : 0, tag, pair,
                  &requests[tag]);
    }
    signal_from(1);
    for (int tag = depth - 1; rank == 0 && tag >= 0; tag--) {
        MPI_Send(source, 1, MPI_BYTE, 1, tag, pair);
    }
    MPI_Waitall(rank == 1 ? depth : 0, requests, MPI_STATUSES_IGNORE);
    return depth;
}

static int posted(int depth) {
    return reversed(depth, 1);
}

static int wildcards(int depth) {
    return reversed(depth, 2);
}

struct game {
    int tag, bytes;
};

static void *play(void *argument) {
    const struct game *game = argument;
    char *ball = target + (size_t)game->tag * (ARENA / 2);
    for (int turn = 0; turn < TURNS; turn++) {
        if (turn % 2 == rank) {
            MPI_Send(ball, game->bytes, MPI_BYTE, 1 - rank, game->tag, pair);
        } else {
            MPI_Recv(ball, game->bytes, MPI_BYTE, 1 - rank, game->tag, pair, MPI_STATUS_IGNORE);
        }
    }
    return NULL;
}

/* Two threads of each rank bounce a message each. */
static int threads(int bytes) {
    int level = MPI_THREAD_SINGLE;
    pthread_t other;
    struct game games[] = {{0, bytes}, {1, bytes}};
    MPI_Query_thread(&level);
    if (level != MPI_THREAD_MULTIPLE || pthread_create(&other, NULL, play, &games[1]) != 0) {
        (void)fprintf(stderr, "threads need OMPI_MPI_THREAD_LEVEL=3\n");
        return MPI_Abort(MPI_COMM_WORLD, 1);
    }
    play(&games[0]);
    pthread_join(other, NULL);
    return 2 * TURNS;
}

static int all_to_all(int bytes) {
    MPI_Alltoall(source, bytes, MPI_BYTE, target, bytes, MPI_BYTE, MPI_COMM_WORLD);
    return 1;
}

static int all_reduce(int bytes) {
    MPI_Allreduce(source, target, bytes / 8, MPI_INT64_T, MPI_BXOR, MPI_COMM_WORLD);
    return 1;
}

/* The root moves on, so that none can run ahead of the others. */
static int broadcast(int bytes) {
    static int root;
    root = (root + 1) % size;
    MPI_Bcast(target, bytes, MPI_BYTE, root, MPI_COMM_WORLD);
    return 1;
}

static const struct workload {
    const char *name;
    int (*round)(int argument);
    int largest;
    bool collective;
} workloads[] = {
    {"latency", latency, ARENA / 2, false},
    {"unaligned", unaligned, ARENA / 2, false},
    {"synchronous", synchronous, ARENA / 2, false},
    {"probed", probed, ARENA / 2, false},
    {"cold", cold, ARENA / 4, false},
    {"strided", strided, ARENA / 4, false},
    {"stream", stream, ARENA / 2, false},
    {"persistent", persistent, ARENA / WINDOW, false},
    {"halo", halo, ARENA / 2, false},
    {"overlap", overlap, ARENA / 2, false},
    {"reversed", posted, DEEPEST, false},
    {"wildcards", wildcards, DEEPEST, false},
    {"threads", threads, ARENA / 2, false},
    {"alltoall", all_to_all, ARENA / 1024, true},
    {"allreduce", all_reduce, ARENA / 2, true},
    {"broadcast", broadcast, ARENA / 2, true},
};

static int by_value(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

/* Doubles the rounds until they take long enough to time, and returns the median of a few. */
static double measure(const struct workload *workload, int argument, MPI_Comm members) {
    double samples[SAMPLES];
    workload->round(argument);
    for (int taken = 0, rounds = 1; taken < SAMPLES;) {
        long operations = 0;
        double seconds = -MPI_Wtime();
        for (int round = 0; round < rounds; round++) {
            operations += workload->round(argument);
        }
        seconds += MPI_Wtime();
        MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, members);
        if (taken == 0 && seconds < 5e-3) {
            rounds *= 2;
        } else {
            samples[taken++] = seconds / (double)operations;
        }
    }
    qsort(samples, SAMPLES, sizeof *samples, by_value);
    return samples[SAMPLES / 2];
}

static const struct workload *parse(const char *text, int *argument) {
    for (size_t at = 0; at < sizeof workloads / sizeof *workloads; at++) {
        size_t length = strlen(workloads[at].name);
        if (strncmp(text, workloads[at].name, length) == 0 && text[length] == ':') {
            long number = strtol(text + length + 1, NULL, 10);
            *argument = (int)number;
            return number > 0 && number <= workloads[at].largest ? &workloads[at] : NULL;
        }
    }
    return NULL;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_split(MPI_COMM_WORLD, rank < 2, 0, &pair);
    source = aligned_alloc(4096, ARENA);
    target = aligned_alloc(4096, ARENA);
    if (source != NULL && target != NULL && rank < 2) {
        memset(source, 1, ARENA);
        memset(target, 2, ARENA);
    }
    for (int at = 1; at < argc; at++) {
        int argument = 0;
        const struct workload *workload = parse(argv[at], &argument);
        if (workload == NULL || size < 2 || source == NULL || target == NULL) {
            (void)fprintf(stderr, "cannot run %s on %d ranks\n", argv[at], size);
            return MPI_Abort(MPI_COMM_WORLD, 1);
        }
        if (workload->collective || rank < 2) {
            double seconds =
                measure(workload, argument, workload->collective ? MPI_COMM_WORLD : pair);
            if (rank == 0) {
                (void)printf("%s %.4f us\n", argv[at], seconds * 1e6);
            }
        }
        MPI_Barrier(MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
