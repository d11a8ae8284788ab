// Checks and times a graph of calls, step for step as measure.py does.
#pragma once

#include <functional>

#include "values.cuh"

struct Subject {
  std::function<void()> call;
  // Fills the inputs and poisons the outputs.
  std::function<void()> prepare;
  // Whether the outputs are those of so many calls. It waits for every PE.
  std::function<bool(int calls)> is_right;
  std::function<void()> after_capture = [] {};
};

// Prints this PE's line: case,rows,setting,PE, and then each batch's nanoseconds for one call.
inline void measure(Job& job, Values& values, const char* name, Shape shape,
                    const std::string& setting, const Subject& subject) {
  alarm(MEASURE_SECONDS);
  auto passes = [&](const std::function<void()>& run, int calls) {
    values.next_round();
    subject.prepare();
    bool was_right_before = subject.is_right(calls);
    run();
    job.barrier();
    return subject.is_right(calls) && !was_right_before;
  };
  bool is_right = passes(subject.call, 1);

  cudaGraph_t graph;
  cudaGraphExec_t executable;
  REQUIRE_ZERO(cudaStreamBeginCapture(job.stream, cudaStreamCaptureModeRelaxed));
  for (int call = 0; call < shape.calls; call++) subject.call();
  REQUIRE_ZERO(cudaStreamEndCapture(job.stream, &graph));
  subject.after_capture();
  REQUIRE_ZERO(cudaGraphInstantiate(&executable, graph, 0));
  auto replay = [&] { REQUIRE_ZERO(cudaGraphLaunch(executable, job.stream)); };
  is_right &= passes(replay, shape.calls);

  // The first batch is untimed, and each of the others is launched while the one before it runs.
  cudaEvent_t ends[BATCHES + 1];
  for (cudaEvent_t& end : ends) REQUIRE_ZERO(cudaEventCreate(&end));
  job.barrier();
  for (cudaEvent_t end : ends) {
    replay();
    REQUIRE_ZERO(cudaEventRecord(end, job.stream));
  }
  job.barrier();

  std::string times;
  for (int batch = 0; batch < BATCHES; batch++) {
    float milliseconds;
    REQUIRE_ZERO(cudaEventElapsedTime(&milliseconds, ends[batch], ends[batch + 1]));
    times += " " + std::to_string(milliseconds * 1e6 / shape.calls);
  }
  printf("%s,%d,%s,%d,%s\n", name, shape.rows, setting.c_str(), job.rank,
         is_right ? times.c_str() : "wrong");

  for (cudaEvent_t end : ends) REQUIRE_ZERO(cudaEventDestroy(end));
  REQUIRE_ZERO(cudaGraphExecDestroy(executable));
  REQUIRE_ZERO(cudaGraphDestroy(graph));
}

// Measures `call`, which leaves the sum of all PEs' `in` in `out`.
inline void measure_sum(Job& job, Values& values, const char* name, Shape shape,
                        const std::string& setting, void* out, void* in, Rounding rounding,
                        std::function<void()> call, std::function<void()> after_capture = [] {}) {
  auto prepare = [&] {
    values.fill(in, shape.count(), job.rank);
    values.poison(out, shape);
  };
  auto is_right = [&](int) { return values.has_sum(out, shape, rounding); };
  measure(job, values, name, shape, setting, {call, prepare, is_right, after_capture});
}
