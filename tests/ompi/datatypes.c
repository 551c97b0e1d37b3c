/* Derived datatypes, checked against what MPI_Pack and MPI_Unpack make of the same memory. */
#include "cases.h"
#include "gpu/memory.h"

#include <sys/mman.h>

enum { KINDS = 7 };

static MPI_Datatype make_type(int kind) {
    MPI_Datatype type;
    switch (kind) {
    case 0: MPI_Type_vector(3, 1, 2, MPI_DOUBLE, &type); break;
    case 1: /* 41 bytes, so that pieces end inside values. */
        MPI_Type_create_struct(3, (int[]){1, 1, 1}, (MPI_Aint[]){0, 16, 56},
                               (MPI_Datatype[]){MPI_CHAR, MPI_C_LONG_DOUBLE_COMPLEX, MPI_DOUBLE},
                               &type);
        break;
    case 2: MPI_Type_indexed(3, (int[]){2, 1, 4}, (int[]){9, 0, 3}, MPI_INT, &type); break;
    case 3: MPI_Type_create_resized(MPI_DOUBLE, 0, 24, &type); break;
    case 4: /* Contiguous, but not from its start. */
        MPI_Type_create_hindexed(1, (int[]){5}, (MPI_Aint[]){12}, MPI_INT, &type);
        break;
    case 5: /* 57 bytes of smaller values, which Open MPI unpacks in another way. */
        MPI_Type_create_struct(3, (int[]){1, 3, 2}, (MPI_Aint[]){0, 8, 48},
                               (MPI_Datatype[]){MPI_CHAR, MPI_DOUBLE, MPI_C_DOUBLE_COMPLEX}, &type);
        break;
    default: /* Nested more deeply than a convertor's own stack. */
        MPI_Type_vector(2, 1, 2, MPI_SHORT, &type);
        for (int depth = 0; depth < 6; depth++) {
            MPI_Datatype inner = type;
            MPI_Type_create_hvector(2, 1, (16 << depth) + 2 * depth, inner, &type);
            MPI_Type_free(&inner);
        }
    }
    MPI_Type_commit(&type);
    return type;
}

static bool has_long_doubles(MPI_Datatype type) {
    int unit;
    MPI_Type_size(type, &unit);
    return unit == 41;
}

static size_t span_of(MPI_Datatype type, int count) {
    MPI_Aint start;
    MPI_Aint extent;
    MPI_Type_get_extent(type, &start, &extent);
    return start + extent * (count + 1);
}

/* Whether `in` began as pattern -1, and has had `count` values of pattern `seed` stored in it. */
static bool holds(const unsigned char *in, size_t span, MPI_Datatype type, int count, int seed) {
    unsigned char *source = pattern(span, seed);
    unsigned char *expected = pattern(span, -1);
    unsigned char *packed = malloc(span);
    MPI_Pack(source, count, type, packed, (int)span, &(int){0}, WORLD);
    MPI_Unpack(packed, (int)span, &(int){0}, expected, count, type, WORLD);
    /* Open MPI may or may not copy the padding of an x87 long double. */
    for (size_t i = 0; has_long_doubles(type) && i < span; i++) {
        if (i % 64 / 16 % 3 > 0 && i % 16 >= 10) expected[i] = in[i];
    }
    bool same = memcmp(in, expected, span) == 0;
    free(packed), free(expected), free(source);
    return same;
}

CASE(core, scattered_values_arrive_and_the_gaps_stay_untouched) {
    static const int BYTES[] = {0, 100, 5000, 100000, 3 * LARGE};
    for (int i = 0; i < KINDS * COUNT(BYTES); i++) {
        MPI_Datatype type = make_type(i % KINDS);
        int unit;
        MPI_Type_size(type, &unit);
        int count = (BYTES[i / KINDS] + unit - 1) / unit;
        size_t span = span_of(type, count + 1);
        unsigned char *out = pattern(span, rank);
        unsigned char *in = pattern(span, -1);
        MPI_Status status;
        MPI_Sendrecv(out, count, type, right, i, in, count + 1, type, left, i, WORLD, &status);
        CHECK(status_is(&status, left, i, count * unit) && holds(in, span, type, count, left));
        MPI_Type_free(&type);
        free(in), free(out);
    }
}

CASE(core, one_side_may_be_contiguous_and_a_type_may_be_freed_early) {
    for (int kind = 0; kind < KINDS; kind++) {
        MPI_Datatype type = make_type(kind);
        MPI_Datatype doomed = make_type(kind);
        int unit;
        MPI_Type_size(type, &unit);
        int count = LARGE / unit;
        size_t span = span_of(type, count);
        unsigned char *out = pattern(span, rank);
        unsigned char *in = pattern(span, -1);
        unsigned char *flat = malloc(LARGE);
        MPI_Request requests[2];
        MPI_Isend(out, count, doomed, right, 1, WORLD, &requests[0]);
        MPI_Irecv(in, count, doomed, right, 2, WORLD, &requests[1]);
        MPI_Type_free(&doomed);
        MPI_Recv(flat, count * unit, MPI_PACKED, left, 1, WORLD, MPI_STATUS_IGNORE);
        MPI_Send(flat, count * unit, MPI_PACKED, left, 2, WORLD);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(holds(in, span, type, count, rank));
        MPI_Type_free(&type);
        free(flat), free(in), free(out);
    }
}

CASE(core, a_persistent_request_packs_afresh_at_each_start) {
    MPI_Datatype type = make_type(1);
    for (int count = 1; count <= 10000; count *= 100) {
        size_t span = span_of(type, count);
        unsigned char *out = malloc(span);
        unsigned char *in = pattern(span, -1);
        MPI_Request requests[2];
        MPI_Send_init(out, count, type, right, 1, WORLD, &requests[0]);
        MPI_Recv_init(in, count, type, left, 1, WORLD, &requests[1]);
        for (int round = 0; round < 3; round++) {
            unsigned char *fresh = pattern(span, round);
            memcpy(out, fresh, span);
            MPI_Startall(2, requests);
            MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
            CHECK(holds(in, span, type, count, round));
            free(fresh);
        }
        MPI_Request_free(&requests[0]);
        MPI_Request_free(&requests[1]);
        free(in), free(out);
    }
    MPI_Type_free(&type);
}

CASE(gpu, device_memory_is_never_touched_as_host_memory) {
    unsigned char *out = mmap((void *)GPU_START, 2 * GPU_SPAN, PROT_NONE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    CHECK(out != MAP_FAILED && mprotect(backing_of(out), GPU_SPAN, PROT_READ | PROT_WRITE) == 0);
    unsigned char *in = out + GPU_SPAN / 2;
    MPI_Datatype types[] = {MPI_DOUBLE, make_type(0), make_type(5)};
    for (int i = 0; i < 2 * COUNT(types); i++) {
        MPI_Datatype type = types[i / 2];
        MPI_Request request;
        int count = i % 2 ? 40000 : 3;
        size_t span = span_of(type, count);
        unsigned char *patterns[] = {pattern(span, rank), pattern(span, -1)};
        memcpy(backing_of(out), patterns[0], span);
        memcpy(backing_of(in), patterns[1], span);
        MPI_Isend(out, count, type, right, i, WORLD, &request);
        MPI_Recv(in, count, type, left, i, WORLD, MPI_STATUS_IGNORE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(holds(backing_of(in), span, type, count, left));
        free(patterns[0]), free(patterns[1]);
    }
    MPI_Type_free(&types[1]), MPI_Type_free(&types[2]);
}
