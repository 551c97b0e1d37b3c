/* A simulated GPU's memory. Touching an address in it faults; its bytes lie one span further on. */
#ifndef TAGWEAVE_TESTS_GPU_MEMORY_H
#define TAGWEAVE_TESTS_GPU_MEMORY_H

#include <stdint.h>

#define GPU_START ((uintptr_t)0x2000000000)
#define GPU_SPAN ((uintptr_t)64 << 20)

static inline void *backing_of(const void *address) {
    uintptr_t number = (uintptr_t)address;
    return (void *)(number - GPU_START < GPU_SPAN ? number + GPU_SPAN : number);
}

#endif
