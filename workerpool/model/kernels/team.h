// Threads that stay together for a whole part of the model. All run the same code, and share out each of its loops.

#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "vectors.h"

// One thread's view of its team.
class Team {
 public:
  template <class Work>
  static void run(long threads, Work work) {
    std::vector<Counter> counters(2 * threads);
#pragma omp parallel num_threads(threads)
    {
      Team team(omp_get_thread_num(), omp_get_num_threads(), counters.data());
      work(team);
    }
  }

  // For work that this thread does by itself.
  static Team alone() { return {0, 1, nullptr}; }

  // Calls `work(item)` once for each item, and returns when all are done. A thread takes consecutive items, so that
  // it can prefetch. Then it helps the others, since the cores of a shared machine do not keep pace.
  template <class Work>
  void share(long items, Work work) {
    if (size == 1) {
      for (long item = 0; item < items; item++) work(item);
      return;
    }
    Counter* taken = counters + turn * size;
    turn = !turn;  // Two sets of counters take turns, so that one can be cleared while the other counts.
    counters[turn * size + index].value.store(0, std::memory_order_relaxed);
    for (long offset = 0; offset < size; offset++) {
      const long owner = (index + offset) % size, first = items * owner / size, end = items * (owner + 1) / size;
      auto& count = taken[owner].value;
      // Reading first spares a write to every other thread's counter, which would slow a large team.
      while (first + count.load(std::memory_order_relaxed) < end) {
        if (const long item = first + count.fetch_add(1, std::memory_order_relaxed); item < end) work(item);
      }
    }
#pragma omp barrier
  }

  // Calls `work(row)` for each row. Narrow ones are shared out several at a time.
  template <class Work>
  void share_rows(long rows, long width, Work work) {
    const long at_once = ceil_div(2048, width);
    share(ceil_div(rows, at_once), [&](long item) {
      for (long row = item * at_once; row < std::min(rows, (item + 1) * at_once); row++) work(row);
    });
  }

  const long index, size;

 private:
  struct alignas(LINE) Counter {
    std::atomic<long> value{0};
  };

  Team(long index, long size, Counter* counters) : index(index), size(size), counters(counters) {}

  Counter* const counters;
  bool turn = false;
};
