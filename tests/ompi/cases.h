/* The frame of the MPI test program: cases register themselves in a suite, and `run` names one. */
#ifndef TAGWEAVE_TESTS_CASES_H
#define TAGWEAVE_TESTS_CASES_H

#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* Longer than any provider sends without waiting for the receiver. */
enum { LARGE = 1 << 20 };

/* In MPI_COMM_WORLD, except in the suites that use sessions. */
extern int rank, size, left, right;
extern char *program;

void add_case(const char *suite, const char *name, void (*body)(void));
_Noreturn void fail(const char *file, int line, const char *condition);

#define CASE(suite, name)                                                                          \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) {                                    \
        add_case(#suite, #name, name);                                                             \
    }                                                                                              \
    static void name(void)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))

/* `len` bytes that differ by `seed` and by position. Free them. */
unsigned char *pattern(size_t len, int seed);
bool has_pattern(const unsigned char *bytes, size_t len, int seed);
bool status_is(const MPI_Status *status, int source, int tag, int bytes);
int class_of(int error);
/* A copy of `comm` whose calls return their errors. */
MPI_Comm forgiving(MPI_Comm comm);
/* Passes a small and a large message round the ranks, or between the two sides. */
void exchange_on(MPI_Comm comm);
void pause_for(double seconds);

#endif
