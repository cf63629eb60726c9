// The thread pool. Each thread works through its own share of a job from the front, so that it reads memory in
// one stream, and then takes from the back of the others' shares, so that no job waits for a thread that is absent.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "kernels.h"

enum {
    MAX_THREADS = 256,
    STACK_BYTES = 1 << 20,  // tasks keep their scratch there
    CLAIM_DIVISOR = 4,      // a thread takes this fraction of what is left of its own share
    SPIN_NS = 20000,        // bridges the gap between two operations
    YIELD_NS = 300000,      // then any other process may have the core, and after this long the thread sleeps
};

// A number that threads can wait on.
typedef struct {
    _Alignas(64) atomic_long value;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} Counter;

static Counter posted = {.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};    // jobs
static Counter finished = {.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};  // tasks
static struct { _Alignas(64) _Atomic uint64_t range; } shares[MAX_THREADS];  // end << 32 | next
static struct { Task *task; const void *context; } job;
static pthread_mutex_t caller = PTHREAD_MUTEX_INITIALIZER;
static atomic_int active = 1;
static int started = 1;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void advance(Counter *counter, long amount) {
    counter->value += amount;
    if (!counter->sleepers) return;
    pthread_mutex_lock(&counter->mutex);
    pthread_mutex_unlock(&counter->mutex);  // whoever missed the new value is now asleep, and hears the call
    pthread_cond_broadcast(&counter->changed);
}

static void await(Counter *counter, long target) {
    if (counter->value >= target) return;
    for (int64_t start = nanoseconds(), waited = 0; waited < YIELD_NS; waited = nanoseconds() - start) {
        if (counter->value >= target) return;
        if (waited > SPIN_NS) sched_yield();
    }
    pthread_mutex_lock(&counter->mutex);
    counter->sleepers++;
    while (counter->value < target) pthread_cond_wait(&counter->changed, &counter->mutex);
    counter->sleepers--;
    pthread_mutex_unlock(&counter->mutex);
}

typedef struct { uint32_t first, count; } Claim;

// Tasks from a share, or none if it is spent. Its owner takes several at once, since each claim first waits for all of
// the thread's stores to land.
static Claim claim(int share, bool is_own) {
    uint64_t range = shares[share].range;
    for (;;) {
        uint32_t next = (uint32_t)range, end = range >> 32;
        if (next == end) return (Claim){0};
        Claim wanted = is_own ? (Claim){next, CEIL_DIV(end - next, CLAIM_DIVISOR)} : (Claim){end - 1, 1};
        uint64_t rest = is_own ? range + wanted.count : range - (UINT64_C(1) << 32);
        if (atomic_compare_exchange_weak(&shares[share].range, &range, rest)) return wanted;
    }
}

// `job` is read only while a task is held: a job cannot end then, so a thread that comes late never sees a stale one.
static void work(int self) {
    long done = 0;
    for (int turn = 0, threads = active; turn < threads && self < threads; turn++)
        for (Claim held; (held = claim((self + turn) % threads, turn == 0)).count; done += held.count)
            for (long i = 0; i < held.count; i++) job.task(job.context, held.first + i);
    if (done) advance(&finished, done);
}

static void *serve(void *self) {
    for (;;) {
        long seen = posted.value;
        work((int)(intptr_t)self);
        await(&posted, seen + 1);
    }
    return NULL;
}

void pool_enter(int threads) {
    pthread_mutex_lock(&caller);
    for (threads = MIN(threads, MAX_THREADS); started < threads; started++) {
        sigset_t all, previous;  // signals belong to Python's threads
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &previous);
        pthread_t thread;
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        pthread_attr_setstacksize(&attributes, STACK_BYTES);
        int refused = pthread_create(&thread, &attributes, serve, (void *)(intptr_t)started);
        pthread_attr_destroy(&attributes);
        pthread_sigmask(SIG_SETMASK, &previous, NULL);
        if (refused) break;  // fewer threads give the same results
        pthread_detach(thread);
    }
    active = MIN(threads, started);
}

void pool_leave(void) { pthread_mutex_unlock(&caller); }

void parallel_for(long count, Task *task, const void *context) {
    int threads = active;
    if (count < 2 || threads < 2) {
        for (long index = 0; index < count; index++) task(context, index);
        return;
    }
    long target = finished.value + count;
    job.task = task;
    job.context = context;
    for (int i = 0; i < threads; i++) {
        uint64_t first = CEIL_DIV(count * i, threads), end = CEIL_DIV(count * (i + 1), threads);
        atomic_store_explicit(&shares[i].range, end << 32 | first, memory_order_release);
    }
    advance(&posted, 1);
    work(0);
    await(&finished, target);
}
