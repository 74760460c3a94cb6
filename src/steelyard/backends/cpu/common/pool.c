// Each thread has a share of a job's items, and helps with the others' shares when its own is done.
// A job ends when its items are done, not when every thread has seen it: a thread that sleeps, or has
// lost its core, delays nobody unless it is in the middle of an item.
#include "common/pool.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/vector.h"

enum {
    FALSE_SHARING_BYTES = 128,  // cache lines are fetched in pairs
    STACK_BYTES = 1 << 20,
    SPIN_NS = 50 * 1000,                // covers the gaps within a decode step
    LINGER_NS = 1000 * 1000,            // covers the gap between two steps
    PREFETCH_BYTES = 2048,              // between two polls
    MOST_PREFETCHED_BYTES = 512 << 10,  // by one thread for one job, which its L2 cache must hold
};

// Where threads sleep. `sleepers` spares the waker a system call when there are none.
typedef struct {
    _Alignas(FALSE_SHARING_BYTES) atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t condition;
} Event;

// How far one thread has come with what is upcoming.
typedef struct {
    _Alignas(FALSE_SHARING_BYTES) unsigned expectation;
    int index;
    int strip;
    uint32_t done;  // of its share of that strip
    uint32_t total;
} Cursor;

typedef struct {
    _Alignas(FALSE_SHARING_BYTES) atomic_int unclaimed;
    Pool* pool;
    pthread_t thread;
    Cursor cursor;
} Share;

struct Pool {
    int threads;
    pid_t process;
    atomic_bool closing;
    Event work;
    Event finished;

    // The job. It cannot change while an item is unfinished, so a thread reads it only after claiming one.
    _Alignas(FALSE_SHARING_BYTES) Task* task;
    const void* argument;
    int items;

    // A thread may read these as they change. That at worst wastes a prefetch, which no address can make fail.
    _Alignas(FALSE_SHARING_BYTES) atomic_uint expectations;
    volatile int num_upcoming;
    volatile Upcoming upcoming[MOST_UPCOMING];

    _Alignas(FALSE_SHARING_BYTES) atomic_int unfinished;
    Share shares[];  // the first is the caller's
};

typedef bool Ready(const Share* share);

static bool has_work(const Share* share) { return share->unclaimed > 0 || share->pool->closing; }
static bool is_finished(const Share* share) { return share->pool->unfinished == 0; }

// Prefetches the next piece of a thread's share of what is upcoming. Returns false if there is none.
static bool prefetch_piece(Share* share) {
    const Pool* pool = share->pool;
    Cursor* cursor = &share->cursor;
    const unsigned expectation = atomic_load_explicit(&pool->expectations, memory_order_acquire);
    if (cursor->expectation != expectation) *cursor = (Cursor){.expectation = expectation};
    if (cursor->index >= pool->num_upcoming || cursor->total >= MOST_PREFETCHED_BYTES) return false;

    const Upcoming upcoming = pool->upcoming[cursor->index];
    const int threads = pool->threads;
    const int from = (int)(share - pool->shares) * upcoming.parts - upcoming.part * threads;  // over `threads`
    const int64_t first = (int64_t)upcoming.strip_bytes * max_int(from, 0) / threads + cursor->done;
    const int64_t end = (int64_t)upcoming.strip_bytes * min_int(from + upcoming.parts, threads) / threads;
    const uint8_t* strip = upcoming.bytes + (size_t)cursor->strip * upcoming.strip_bytes;
    for (int64_t at = first; at < end && at < first + PREFETCH_BYTES; at += CACHE_LINE) {
        __builtin_prefetch(strip + at, 0, 2);
        cursor->total += CACHE_LINE;
    }
    cursor->done += PREFETCH_BYTES;
    if (first + PREFETCH_BYTES < end) return true;
    cursor->done = 0;
    if (++cursor->strip < upcoming.strips) return true;
    cursor->strip = 0;
    cursor->index++;
    return true;
}

// Polls for up to `timeout` nanoseconds. After SPIN_NS it yields the core between polls.
static bool poll_until(Ready* ready, Share* share, int64_t timeout) {
    int64_t start = nanoseconds();
    for (int64_t waited = 0; waited < timeout; waited = nanoseconds() - start) {
        if (waited > SPIN_NS) sched_yield();
        for (int spin = 0; spin < 32; spin++) {
            if (ready(share)) return true;
            if (!prefetch_piece(share)) relax();
        }
    }
    return false;
}

// A thread that wakes to find its share already taken polls again. Otherwise it might be late for every job.
static void wait_until(Ready* ready, Share* share, Event* event, int64_t timeout) {
    while (!ready(share) && !poll_until(ready, share, timeout)) {
        pthread_mutex_lock(&event->mutex);
        event->sleepers++;
        if (!ready(share)) pthread_cond_wait(&event->condition, &event->mutex);
        event->sleepers--;
        pthread_mutex_unlock(&event->mutex);
    }
}

// The child of a fork has none of the workers, and their locks in any state. Its caller does every item.
static bool is_forked(const Pool* pool) { return getpid() != pool->process; }

static void notify(const Pool* pool, Event* event) {
    atomic_thread_fence(memory_order_seq_cst);  // either the sleeper sees the news, or we see the sleeper
    if (!event->sleepers || is_forked(pool)) return;
    pthread_mutex_lock(&event->mutex);  // a sleeper that missed the news is waiting by the time we have this
    pthread_mutex_unlock(&event->mutex);
    pthread_cond_broadcast(&event->condition);
}

// Where a share begins among the job's items.
static int first_item(const Pool* pool, int share) {
    return (int)(((int64_t)pool->items * share + pool->threads - 1) / pool->threads);
}

// Claims and runs one share's items until it has none left.
static void drain(Pool* pool, int index) {
    Share* share = &pool->shares[index];
    int done = 0;
    while (atomic_load_explicit(&share->unclaimed, memory_order_relaxed) > 0) {
        int unclaimed = atomic_fetch_sub(&share->unclaimed, 1);
        if (unclaimed <= 0) break;
        pool->task(pool->argument, first_item(pool, index + 1) - unclaimed);
        done++;
    }
    if (done && atomic_fetch_sub(&pool->unfinished, done) == done) notify(pool, &pool->finished);
}

// Finishes the share of thread number `self`, then steals from the others.
static void work(Pool* pool, int self) {
    for (int offset = 0; offset < pool->threads; offset++) {
        drain(pool, (self + offset) % pool->threads);
        if (has_work(&pool->shares[self])) return;  // the next job has begun: its own share comes first
    }
}

static void* worker_main(void* argument) {
    Share* share = argument;
    Pool* pool = share->pool;
    while (!pool->closing) {
        wait_until(has_work, share, &pool->work, LINGER_NS);
        work(pool, (int)(share - pool->shares));
    }
    return NULL;
}

int pool_threads(const Pool* pool) { return pool->threads; }

void pool_run(Pool* pool, Task* task, const void* argument, int items) {
    if (items <= 1 || pool->threads == 1) {
        for (int item = 0; item < items; item++) task(argument, item);
        return;
    }
    pool->task = task;
    pool->argument = argument;
    pool->items = items;
    atomic_store_explicit(&pool->unfinished, items, memory_order_relaxed);
    for (int index = 0; index < pool->threads; index++) {
        int count = first_item(pool, index + 1) - first_item(pool, index);
        atomic_store_explicit(&pool->shares[index].unclaimed, count, memory_order_release);
    }
    notify(pool, &pool->work);
    work(pool, 0);
    // The caller never yields: a busy neighbour would keep the core for a whole time slice.
    wait_until(is_finished, &pool->shares[0], &pool->finished, SPIN_NS);
}

void pool_expect(Pool* pool, const Upcoming* upcoming, int count) {
    for (int index = 0; index < count; index++) pool->upcoming[index] = upcoming[index];
    pool->num_upcoming = count;
    atomic_store_explicit(&pool->expectations, pool->expectations + 1, memory_order_release);
}

bool pool_prefetch(Pool* pool) { return prefetch_piece(&pool->shares[0]); }

static void event_init(Event* event) {
    pthread_mutex_init(&event->mutex, NULL);
    pthread_cond_init(&event->condition, NULL);
}

static void event_destroy(Event* event) {
    pthread_cond_destroy(&event->condition);
    pthread_mutex_destroy(&event->mutex);
}

int start_thread(pthread_t* thread, void* (*run)(void*), void* argument) {
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = pthread_create(thread, &attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
    return error;
}

Pool* pool_open(int threads) {
    size_t bytes = sizeof(Pool) + threads * sizeof(Share);
    Pool* pool = aligned_alloc(FALSE_SHARING_BYTES, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->process = getpid();
    event_init(&pool->work);
    event_init(&pool->finished);
    for (int index = 0; index < threads; index++) pool->shares[index].pool = pool;
    // Workers read the count only once they have a job, or expect one.
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        Share* share = &pool->shares[pool->threads];
        int error = start_thread(&share->thread, worker_main, share);
        if (error) {
            pool_close(pool);
            errno = error;
            return NULL;
        }
    }
    return pool;
}

void pool_close(Pool* pool) {
    if (is_forked(pool)) return;
    pool->closing = true;
    notify(pool, &pool->work);
    for (int index = 1; index < pool->threads; index++) pthread_join(pool->shares[index].thread, NULL);
    event_destroy(&pool->work);
    event_destroy(&pool->finished);
    free(pool);
}
