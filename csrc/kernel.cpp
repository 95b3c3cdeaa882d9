// Shares a job's rows among threads. Compiled once per instruction set, with VALID_RUN naming the entry point.
#if defined(__GNUC__) && !defined(__clang__) && !defined(VALID_ISA_avx2)
// GCC otherwise emits the unrolled polynomials one after another, and each waits on itself. AVX2 lacks the registers.
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif

#include <stdlib.h>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "row.h"

namespace valid {
namespace {

constexpr int64_t kLogitsPerThread = 1 << 14;  // fewer do not repay waking a thread
constexpr int64_t kCacheLine = 128;

// A large result is fresh memory, and faulting it in 4 kB at a time costs more than the arithmetic.
void prefer_huge_pages([[maybe_unused]] const Job& job) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t start = uintptr_t(job.result), bytes = job.rows * job.vocab * sizeof(float);
  const uintptr_t begin = (start + kHuge - 1) / kHuge * kHuge, end = (start + bytes) / kHuge * kHuge;
  if (job.result && bytes >= 4 * kHuge) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Never inlined: one copy of the code gives one rounding, whoever calls it.
__attribute__((noinline)) void run_row(const Job& job, int64_t row, Team team, char* scratch) {
  Row(job, row, team, scratch).run();
}

// Threads take whole rows while there are enough to go round, then split into a team for each row left.
// `scratch` has a slot for each thread and each team. A slot starts with a line for the team's counter.
void work(const Job& job, int thread, int threads, int64_t* taken, char* scratch, int64_t slot) {
  const int teams = int(job.rows % threads);
  const int64_t whole = job.rows - teams;
  for (int64_t row; whole && (row = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < whole;)
    run_row(job, row, Team{}, scratch + thread * slot + kCacheLine);
  if (!teams) return;
  const int team = thread % teams, size = (threads - team + teams - 1) / teams;
  char* shared = scratch + (threads + team) * slot;
  run_row(job, whole + team, Team{thread / teams, size, reinterpret_cast<int*>(shared)}, shared + kCacheLine);
}

}  // namespace

bool VALID_RUN(const Job& job) {
  const int64_t logits = job.rows * (job.layers + 1) * job.vocab;
  const int threads = int(larger<int64_t>(1, smaller<int64_t>(job.threads, logits / kLogitsPerThread)));
  const int64_t slot = (Row::scratch_bytes(job) / kCacheLine + 2) * kCacheLine;
  char* scratch = static_cast<char*>(malloc(2 * threads * slot));
  if (!scratch) return false;
  for (int i = 0; i < 2 * threads; ++i) memset(scratch + i * slot, 0, sizeof(int));
  prefer_huge_pages(job);

  int64_t taken = 0;
#ifdef _OPENMP
  // One thread stays clear of OpenMP, whose pool does not survive a fork.
  if (threads > 1) {
#pragma omp parallel num_threads(threads)
    work(job, omp_get_thread_num(), omp_get_num_threads(), &taken, scratch, slot);
  } else
#endif
    work(job, 0, 1, &taken, scratch, slot);
  free(scratch);
  return true;
}

}  // namespace valid
