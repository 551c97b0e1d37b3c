/* Checks and times whichever PML it runs on. ompi/kit/compare runs it on two.
 *
 * usage: mpirun ... pairs [SECONDS-PER-FIGURE]
 * All ranks exchange checked messages. Then each node is timed with the next, one pair at a time;
 * on a single node, each rank is. A line per pair goes to standard output:
 * "pair NAME LATENCY-US RATE-MILLIONS BANDWIDTH-GB".
 */
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

enum { LARGEST = 4 << 20, SMALL = 8, STREAMED = 256 << 10, WINDOW = 16, NAME = 80 };

static unsigned char out[LARGEST], in[LARGEST];
static double seconds_per_figure = 0.1;

static unsigned char byte_at(int position, int sender, int len) {
    return (unsigned char)(position % 251 + sender * 7 + len % 13);
}

/* Every length goes to partners at doubling distances, whole and as every second byte. */
static void check_messages(int rank, int size) {
    for (int distance = 1; distance < size; distance *= 2) {
        int to = (rank + distance) % size;
        int from = (rank + size - distance) % size;
        for (int len = 0; len <= LARGEST / 2; len = len * 5 + 1) {
            for (int stride = 1; stride <= 2; stride++) {
                MPI_Datatype type;
                MPI_Status status;
                int count;
                for (int i = 0; i < len; i++) out[(size_t)i * stride] = byte_at(i, rank, len);
                MPI_Type_vector(len, 1, stride, MPI_BYTE, &type);
                MPI_Type_commit(&type);
                MPI_Sendrecv(out, 1, type, to, stride, in, LARGEST, MPI_BYTE, from, MPI_ANY_TAG,
                             MPI_COMM_WORLD, &status);
                MPI_Type_free(&type);
                MPI_Get_count(&status, MPI_BYTE, &count);
                bool right = count == len && status.MPI_TAG == stride;
                for (int i = 0; right && i < len; i++) right = in[i] == byte_at(i, from, len);
                if (right) continue;
                (void)fprintf(stderr, "error: %d bytes from rank %d reached rank %d wrong\n", len,
                              from, rank);
                MPI_Abort(MPI_COMM_WORLD, 1);
            }
        }
    }
}

/* The leader sends `window` messages and gets a small one back. Its tag says whether more follow,
 * and the leader's result is the mean time of a round. */
static double time_rounds(MPI_Comm comm, int peer, bool leads, int len, int window) {
    double start = 0;
    int rounds = -1;
    for (int more = true; more; rounds++) {
        MPI_Request requests[WINDOW];
        MPI_Status statuses[WINDOW];
        if (rounds == 0) start = MPI_Wtime();
        more = rounds < 1 || MPI_Wtime() - start < seconds_per_figure;
        for (int i = 0; i < window; i++) {
            size_t at = (size_t)i * len;
            if (leads) MPI_Isend(out + at, len, MPI_BYTE, peer, more, comm, &requests[i]);
            if (!leads) MPI_Irecv(in + at, len, MPI_BYTE, peer, MPI_ANY_TAG, comm, &requests[i]);
        }
        MPI_Waitall(window, requests, statuses);
        if (leads) {
            MPI_Recv(in, SMALL, MPI_BYTE, peer, 0, comm, MPI_STATUS_IGNORE);
        } else {
            MPI_Send(out, SMALL, MPI_BYTE, peer, 0, comm);
            more = statuses[0].MPI_TAG;
        }
    }
    return (MPI_Wtime() - start) / rounds;
}

static void time_pairs(MPI_Comm comm, int world_rank) {
    int me;
    int size;
    char host[MPI_MAX_PROCESSOR_NAME];
    char name[NAME];
    MPI_Comm_rank(comm, &me);
    MPI_Comm_size(comm, &size);
    MPI_Get_processor_name(host, &(int){0});
    (void)snprintf(name, sizeof name, "%.64s:%d", host, world_rank);
    char(*names)[NAME] = calloc(size, NAME);
    MPI_Gather(name, NAME, MPI_CHAR, names, NAME, MPI_CHAR, 0, comm);
    for (int first = 0; first < (size == 2 ? 1 : size); first++) {
        int second = (first + 1) % size;
        double figures[3] = {0};
        if (me == first || me == second) {
            bool leads = me == first;
            int peer = leads ? second : first;
            figures[0] = time_rounds(comm, peer, leads, SMALL, 1) / 2 * 1e6;
            figures[1] = WINDOW / time_rounds(comm, peer, leads, SMALL, WINDOW) / 1e6;
            figures[2] = WINDOW / time_rounds(comm, peer, leads, STREAMED, WINDOW) * STREAMED / 1e9;
        }
        MPI_Bcast(figures, 3, MPI_DOUBLE, first, comm);
        if (me > 0) continue;
        printf("pair %s-%s %.3f %.3f %.3f\n", names[first], names[second], figures[0], figures[1],
               figures[2]);
    }
    free(names);
}

int main(int argc, char **argv) {
    int rank;
    int size;
    int node_rank;
    int node_size;
    MPI_Comm node;
    MPI_Comm timed;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc > 1) seconds_per_figure = strtod(argv[1], NULL);
    if (size < 2 || argc > 2 || !(seconds_per_figure > 0)) {
        (void)fprintf(stderr, "usage: mpirun -n TWO-OR-MORE pairs [SECONDS-PER-FIGURE]\n");
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    check_messages(rank, size);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &node_rank);
    MPI_Comm_size(node, &node_size);
    bool takes_part = node_rank == 0 || node_size == size;
    MPI_Comm_split(MPI_COMM_WORLD, takes_part ? 0 : MPI_UNDEFINED, rank, &timed);
    if (takes_part) time_pairs(timed, rank), MPI_Comm_free(&timed);
    MPI_Comm_free(&node);
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
