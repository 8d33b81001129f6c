/* A pool of threads. Each starts on its own share of the tasks, so that successive kernels find
   their data in the same core's cache, and then steals. The caller never waits for a thread that
   has not begun a task, so busy cores cost little. */

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

enum { MOST_THREADS = 64, SPINS = 1 << 13 };

/* The next task in the high half, and the end of the share in the low half. */
static struct { _Alignas(128) _Atomic uint64 range; } shares[MOST_THREADS];
static struct { _Alignas(128) Task task; void *job; _Atomic int64 unfinished; } current;
static _Alignas(128) atomic_int sleepers, threads = 1;
static _Alignas(128) atomic_flag taken = ATOMIC_FLAG_INIT;
static int wanted = 1;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;

static int has_tasks(uint64 range) { return range >> 32 < (uint32)range; }

static void relax(int spins) {
  if (spins % 128 == 127) sched_yield();
#if defined __x86_64__
  __builtin_ia32_pause();
#elif defined __aarch64__
  __asm__ volatile("isb");
#endif
}

static void work(int self) {
  int64 done = 0;
  for (int i = 0, n = threads; i < n; i++) {
    _Atomic uint64 *share = &shares[(self + i) % n].range;
    for (uint64 range = *share; has_tasks(range);) {
      /* A thief takes from the far end. */
      if (!atomic_compare_exchange_weak(share, &range, i ? range - 1 : range + (1ull << 32))) continue;
      current.task(current.job, i ? (uint32)range - 1 : range >> 32);
      done++, range = *share;
    }
  }
  if (done) current.unfinished -= done;
}

static void *serve(void *number) {
  int self = (int64)number;
  fesetenv(FE_DFL_ENV);
  for (;; work(self)) {
    for (int spins = 0; spins < SPINS && !has_tasks(shares[self].range); spins++) relax(spins);
    if (has_tasks(shares[self].range)) continue;
    pthread_mutex_lock(&lock);
    sleepers = 1;
    if (!has_tasks(shares[self].range)) pthread_cond_wait(&wake, &lock);
    pthread_mutex_unlock(&lock);
  }
  return 0;
}

static void start_threads(void) {
  sigset_t all, before; /* signals are for Python's threads */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_attr_t options; /* products keep their packed blocks on the stack */
  pthread_attr_init(&options);
  pthread_attr_setstacksize(&options, 2 << 20);
  for (pthread_t thread; threads < wanted; threads++)
    if (pthread_create(&thread, &options, serve, (void *)(int64)threads)) break;
  wanted = threads;
  pthread_sigmask(SIG_SETMASK, &before, 0);
}

void boat_parallel(Task task, void *job, int64 count) {
  if (count == 1 || wanted == 1 || atomic_flag_test_and_set(&taken)) {
    for (int64 i = 0; i < count; i++) task(job, i);
    return;
  }
  if (threads < wanted) start_threads();
  current.task = task, current.job = job, current.unfinished = count;
  for (int n = threads, i = n - 1; i >= 0; i--)
    shares[i].range = (uint64)((count * i + n - 1) / n) << 32 | (count * (i + 1) + n - 1) / n;
  if (sleepers) {
    pthread_mutex_lock(&lock);
    sleepers = 0;
    pthread_cond_broadcast(&wake);
    pthread_mutex_unlock(&lock);
  }
  work(0);
  for (int spins = 0; current.unfinished; spins++) relax(spins);
  atomic_flag_clear(&taken);
}

/* The child of a fork has none of the threads, so it works alone. */
static void after_fork(void) { wanted = 1; }

void boat_use_threads(int count) {
  wanted = MIN(count, MOST_THREADS);
  pthread_atfork(0, 0, after_fork);
}
