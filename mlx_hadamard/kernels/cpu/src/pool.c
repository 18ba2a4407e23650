// One thread pool for every kernel and for BLAS, so that two pools never spin against each other.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "common.h"

// Decoding calls a kernel every few tens of microseconds, and waking a thread takes as long.
#define SPINS_BEFORE_SLEEP 4000

int thread_count = 1;

static struct {
  pthread_mutex_t owner, bed;
  pthread_cond_t alarm;
  int workers;
  atomic_int sleepers;
  _Atomic i64 unclaimed, unfinished;
  i64 count;
  task run;
  const void *job;
} pool;

INLINE void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

static bool run_one(void) {
  i64 left = pool.unclaimed;
  while (left > 0) {
    if (atomic_compare_exchange_weak(&pool.unclaimed, &left, left - 1)) {
      // The owner waits for this task, so the job cannot change under it.
      pool.run(pool.job, pool.count - left);
      pool.unfinished--;
      return true;
    }
  }
  return false;
}

static void *work(void *unused) {
  for (;;) {
    for (int idle = 0; idle < SPINS_BEFORE_SLEEP; idle++) {
      if (run_one()) idle = 0;
      if (idle % 16 == 15) sched_yield();  // MLX's own thread may be waiting for this core
      relax();
    }
    pthread_mutex_lock(&pool.bed);
    pool.sleepers++;
    if (pool.unclaimed == 0) pthread_cond_wait(&pool.alarm, &pool.bed);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.bed);
  }
  return unused;
}

static void start_workers(void) {
  sigset_t all, before;  // signals belong to Python's main thread
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (; pool.workers < thread_count - 1; pool.workers++) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, work, NULL) == 0) pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void parallel(i64 count, task run, const void *job) {
  if (count < 2 || thread_count < 2 || pthread_mutex_trylock(&pool.owner) != 0) {
    for (i64 i = 0; i < count; i++) run(job, i);
    return;
  }
  if (pool.workers < thread_count - 1) start_workers();
  pool.run = run;
  pool.job = job;
  pool.count = count;
  pool.unfinished = count;
  pool.unclaimed = count;
  if (pool.sleepers > 0) {
    pthread_mutex_lock(&pool.bed);
    pthread_cond_broadcast(&pool.alarm);
    pthread_mutex_unlock(&pool.bed);
  }
  while (run_one()) continue;
  for (i64 spins = 0; pool.unfinished > 0; spins++) {
    if (spins < SPINS_BEFORE_SLEEP) relax();
    else sched_yield();
  }
  pthread_mutex_unlock(&pool.owner);
}

typedef struct {
  i64 floats;
  _Alignas(64) float data[];
} arena;
static pthread_key_t arenas[SLOTS];

float *scratch(enum slot slot, i64 floats) {
  arena *a = pthread_getspecific(arenas[slot]);
  if (a == NULL || a->floats < floats) {
    free(a);
    if (posix_memalign((void **)&a, 64, sizeof(arena) + floats * sizeof(float)) != 0) {
      fputs("mlx-hadamard: out of memory\n", stderr);
      abort();
    }
    a->floats = floats;
    pthread_setspecific(arenas[slot], a);
  }
  return a->data;
}

static void reset_pool(void) {
  memset(&pool, 0, sizeof pool);
  pthread_mutex_init(&pool.owner, NULL);
  pthread_mutex_init(&pool.bed, NULL);
  pthread_cond_init(&pool.alarm, NULL);
}

__attribute__((constructor)) static void set_up(void) {
  reset_pool();
  pthread_atfork(NULL, NULL, reset_pool);  // a child has none of the workers
  for (int slot = 0; slot < SLOTS; slot++) pthread_key_create(&arenas[slot], free);
}

EXPORT void mh_set_threads(i64 count) { thread_count = count; }
