// A persistent pool of threads. The thread that calls `pool_run` is one of them.
#pragma once

#include <pthread.h>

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
