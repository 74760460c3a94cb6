// The thread that answers a device's requests for experts. fused_moe_worker.py describes the mailbox.
//
// A device cannot wake a thread, so the worker polls. As it stays idle it sleeps between polls, each time for a small
// share of how long it has been idle. So it costs an idle engine nothing, and yet every request is answered.
#include <errno.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "ops/fused_moe.h"

enum {
    SPIN_NS = 200 * 1000,         // covers the gap between two layers
    LINGER_NS = 2 * 1000 * 1000,  // covers the gap between two steps
    SECOND_NS = 1000 * 1000 * 1000,
    IDLE_PER_NAP = 32,
};

typedef struct {
    MoeWorkerArgs args;
    pid_t process;
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t woken;
    atomic_bool closing;
    _Atomic int64_t idle_since;
    int foreseen_op;  // whose experts are being prefetched
} Worker;

// Starts prefetching the experts that the device foresees, if they are those of another op than before.
static void heed_forecast(void* argument) {
    Worker* worker = argument;
    const MoeWorkerArgs* args = &worker->args;
    const Forecast forecast = *(volatile Forecast*)&args->mailbox->forecast;
    if (forecast.op == worker->foreseen_op || forecast.op < 0 || forecast.op >= args->num_ops) return;
    worker->foreseen_op = forecast.op;
    prefetch_inner(args->pool, &args->ops[forecast.op], forecast.experts, MOST_FORESEEN);
}

// After an interrupted step, the device may write its next request while this one is read. The answer is then of no
// use and is never taken, but nothing that was read may lead out of a buffer: so the routes are copied first.
static void compute(Worker* worker) {
    const MoeWorkerArgs* args = &worker->args;
    const int index = __atomic_load_n(&args->mailbox->op, __ATOMIC_RELAXED);
    const StepHeader header = {.rows = __atomic_load_n(&args->mailbox->rows, __ATOMIC_RELAXED)};
    if (index < 0 || index >= args->num_ops || header.rows < 0 || header.rows > args->most_rows) return;
    const FusedMoeArgs* op = &args->ops[index];
    memcpy(op->routes.values, args->routes, sizeof(float) * header.rows * op->routes.width);
    memset(op->out.values, 0, sizeof(float) * header.rows * op->out.width);
    run_experts(&(Context){.pool = args->pool, .header = &header}, op, heed_forecast, worker);
}

static void nap(Worker* worker) {
    pthread_mutex_lock(&worker->mutex);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    const int64_t end = now.tv_nsec + (nanoseconds() - worker->idle_since) / IDLE_PER_NAP;
    const struct timespec until = {now.tv_sec + end / SECOND_NS, end % SECOND_NS};
    if (!worker->closing) pthread_cond_timedwait(&worker->woken, &worker->mutex, &until);
    pthread_mutex_unlock(&worker->mutex);
}

static void* serve(void* argument) {
    Worker* worker = argument;
    Mailbox* mailbox = worker->args.mailbox;
    unsigned long long answered = 0;
    while (!worker->closing) {
        const unsigned long long asked = __atomic_load_n(&mailbox->asked, __ATOMIC_ACQUIRE);
        const int64_t idle = nanoseconds() - worker->idle_since;
        if (asked != answered) {
            compute(worker);
            answered = asked;
            __atomic_store_n(&mailbox->answered, answered, __ATOMIC_RELEASE);
            worker->idle_since = nanoseconds();
        } else if (idle < SPIN_NS) {
            heed_forecast(worker);
            if (!pool_prefetch(worker->args.pool)) relax();
        } else if (idle < LINGER_NS) {
            sched_yield();
        } else {
            nap(worker);
        }
    }
    __atomic_store_n(&mailbox->answered, WORKER_CLOSED, __ATOMIC_RELEASE);
    return NULL;
}

static void free_worker(Worker* worker) {
    pthread_cond_destroy(&worker->woken);
    pthread_mutex_destroy(&worker->mutex);
    free(worker);
}

// The worker becomes the one caller of its pool. NULL, with errno set, where the system refuses a thread.
EXPORT Worker* moe_worker_open(const MoeWorkerArgs* args) {
    Worker* worker = malloc(sizeof *worker);
    if (!worker) return NULL;
    *worker = (Worker){.args = *args, .process = getpid(), .idle_since = nanoseconds()};
    pthread_mutex_init(&worker->mutex, NULL);
    pthread_cond_init(&worker->woken, NULL);
    const int error = start_thread(&worker->thread, serve, worker);
    if (!error) return worker;
    free_worker(worker);
    errno = error;
    return NULL;
}

// Says that requests are about to come.
EXPORT void moe_worker_wake(Worker* worker) {
    pthread_mutex_lock(&worker->mutex);
    worker->idle_since = nanoseconds();
    pthread_mutex_unlock(&worker->mutex);
    pthread_cond_signal(&worker->woken);
}

// Ends the worker after the request in hand, and releases whatever waits for an answer, now or later.
EXPORT void moe_worker_close(Worker* worker) {
    if (getpid() != worker->process) return;  // the child of a fork has no such thread
    worker->closing = true;
    moe_worker_wake(worker);
    pthread_join(worker->thread, NULL);
    free_worker(worker);
}
