// A persistent pool of threads. The thread that calls `pool_run` is one of them.
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/export.h"

typedef struct Pool Pool;
typedef void Task(const void* argument, int item);

// NULL, with errno set, where the system refuses a thread.
EXPORT Pool* pool_open(int threads);
EXPORT void pool_close(Pool* pool);

int pool_threads(const Pool* pool);

// Calls task(argument, item) for each item below `items`, and returns when all are done. A thread takes
// consecutive items, so neighbouring items should read neighbouring memory. One caller at a time.
void pool_run(Pool* pool, Task* task, const void* argument, int items);

// Memory that a coming job will read: `strips` runs of `strip_bytes`, one after another. The job's items are in `parts`
// equal parts, and those of part number `part` go through each strip from its start to its end.
typedef struct {
    const uint8_t* bytes;
    uint32_t strip_bytes;
    uint8_t strips;
    uint8_t part;
    uint8_t parts;
} Upcoming;

enum { MOST_UPCOMING = 64 };

// From now on, a thread that waits for a job brings its own share of this memory into its cache.
void pool_expect(Pool* pool, const Upcoming* upcoming, int count);

// Lets the caller do a little of that, as it waits for something else. Returns false if there was nothing left.
bool pool_prefetch(Pool* pool);

// Starts a thread that blocks every signal, so that Ctrl-C reaches the interpreter's. Returns an errno, or 0.
int start_thread(pthread_t* thread, void* (*run)(void*), void* argument);

// A pause between two polls.
static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}
