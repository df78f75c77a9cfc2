// Runs the CPU kernels on a standalone thread pool, without Python or XLA: under ThreadSanitizer, which cannot
// instrument XLA's pool, and under an emulator of another architecture. scripts/check_cpu_kernels.sh builds it.
#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <future>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "cpu/gemm_driver.h"
#include "cpu/instruction_sets.h"
#include "cpu/moe/routing.h"
#include "cpu/scheduler/split_k.h"

namespace jaxgemm::cpu {

void check_quantized_gemms(int case_count, const ThreadPool& pool);  // cpu_quantized.cc

namespace {

class WorkerPool {
 public:
  explicit WorkerPool(int thread_count) {
    for (int i = 0; i < thread_count; ++i) threads_.emplace_back([this] { run_tasks(); });
  }

  // A null task stops one thread.
  ~WorkerPool() {
    for (size_t i = 0; i < threads_.size(); ++i) schedule(nullptr);
    for (std::thread& thread : threads_) thread.join();
  }

  void schedule(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    task_available_.notify_one();
  }

  ThreadPool get_pool() {
    return {int(threads_.size()), [this](std::function<void()> task) { schedule(std::move(task)); }};
  }

 private:
  void run_tasks() {
    while (const std::function<void()> task = pop_task()) task();
  }

  std::function<void()> pop_task() {
    std::unique_lock lock(mutex_);
    task_available_.wait(lock, [this] { return !tasks_.empty(); });
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  std::mutex mutex_;
  std::condition_variable task_available_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::thread> threads_;
};

using FloatArray = std::vector<float>;

// Returns `count` integers in [-2, 2], whose sums are exact in any order.
FloatArray make_random_integers(int count, int seed) {
  std::minstd_rand engine(seed);
  FloatArray values(count);
  for (float& value : values) value = int(engine() % 5) - 2;
  return values;
}

void expect(bool condition, const char* description) {
  if (condition) return;
  std::fprintf(stderr, "incorrect result: %s\n", description);
  std::exit(1);
}

// The shape of a grouped y = x @ w, which is checked with its gradients dx and dw.
struct TestCase {
  int k, n;
  std::vector<int> sizes;

  int count_groups() const { return int(sizes.size()); }
  int count_rows() const { return std::accumulate(sizes.begin(), sizes.end(), 0); }

  GemmProblem make_problem(GroupedAxis grouped_axis, GemmShape shape, Operand a, Operand b, FloatArray& result) const {
    GemmProblem problem{};
    problem.shape = shape;
    problem.a = a;
    problem.b = b;
    problem.layers = {nullptr, 1};
    problem.groups = {grouped_axis, false, count_groups(), count_groups(), sizes.data(), nullptr};
    problem.result = {result.data(), DType::f32, grouped_axis == GroupedAxis::m ? 1 : count_groups(), true};
    return problem;
  }
};

Operand make_operand(const FloatArray& values, int rows, int columns, bool k_major) {
  return {values.data(), DType::f32, int(values.size()) / rows / columns, rows, columns, k_major, nullptr, {}};
}

// Checks the gate epilogue, and combines its rows with top_k = 1.
void check_gate_and_combine(GemmProblem problem, const FloatArray& pre_activation, const ThreadPool& pool) {
  const int row_count = problem.shape.m;
  const int width = problem.shape.n / 2;
  std::vector<int> identity_permutation(row_count);
  std::iota(identity_permutation.begin(), identity_permutation.end(), 0);
  FloatArray activation(row_count * width), saved_pre_activation(pre_activation.size()),
      combined_rows(activation.size());
  problem.epilogue.kind = EpilogueKind::gate;
  problem.epilogue.gate = {Activation::silu, GateLayout::halves, 1, INFINITY, 0, false};
  problem.epilogue.assignment_of_row = identity_permutation.data();
  problem.epilogue.forward = {activation.data(), saved_pre_activation.data()};
  run_gemm(problem, {}, pool);
  run_combine({DType::f32, row_count, 1, width, row_count, activation.data(), identity_permutation.data(), nullptr,
               combined_rows.data()},
              pool);

  expect(saved_pre_activation == pre_activation, "the pre-activation");
  for (int i = 0; i < row_count * width; ++i) {
    const float* gate = &saved_pre_activation[i / width * problem.shape.n + i % width];
    const double expected = *gate / (1 + std::exp(-double{*gate})) * gate[width];
    expect(std::abs(combined_rows[i] - expected) <= 1e-6 * std::abs(expected) + 1e-30, "the activation");
  }
}

// Runs `problem`, whose result is `actual`, with each config that its launch lists.
void check_every_config(const GemmProblem& problem, FloatArray& actual, const FloatArray& expected,
                        const ThreadPool& pool) {
  run_gemm(problem, {{}, "list configs"}, pool);
  const LaunchRecord launch = take_launches().at(0);
  for (const std::string& config : launch.candidates) {
    std::fill(actual.begin(), actual.end(), NAN);
    run_gemm(problem, {config, {}}, pool);
    expect(actual == expected, config.c_str());
  }
}

// With forces_configs, check_case reads the global launch log, so it must not run concurrently with another call.
void check_case(const TestCase& test_case, const ThreadPool& pool, bool forces_configs = false) {
  const int m = test_case.count_rows();
  const FloatArray x = make_random_integers(m * test_case.k, 1);
  const FloatArray w = make_random_integers(test_case.count_groups() * test_case.k * test_case.n, 2);
  const FloatArray dy = make_random_integers(m * test_case.n, 3);
  FloatArray expected_y(dy.size()), expected_dx(x.size()), expected_dw(w.size());
  for (int group = 0, row = 0; group < test_case.count_groups(); ++group) {
    for (const int end = row + test_case.sizes[group]; row < end; ++row) {
      for (int i = 0; i < test_case.k; ++i) {
        for (int j = 0; j < test_case.n; ++j) {
          const int weight_index = (group * test_case.k + i) * test_case.n + j;
          expected_y[row * test_case.n + j] += x[row * test_case.k + i] * w[weight_index];
          expected_dx[row * test_case.k + i] += dy[row * test_case.n + j] * w[weight_index];
          expected_dw[weight_index] += x[row * test_case.k + i] * dy[row * test_case.n + j];
        }
      }
    }
  }

  FloatArray y(dy.size(), NAN), dx(x.size(), NAN), dw(w.size(), NAN);
  const GemmProblem forward =
      test_case.make_problem(GroupedAxis::m, {m, test_case.n, test_case.k}, make_operand(x, m, test_case.k, true),
                             make_operand(w, test_case.k, test_case.n, false), y);
  const GemmProblem dgrad =
      test_case.make_problem(GroupedAxis::m, {m, test_case.k, test_case.n}, make_operand(dy, m, test_case.n, true),
                             make_operand(w, test_case.k, test_case.n, true), dx);
  GemmProblem wgrad =
      test_case.make_problem(GroupedAxis::k, {test_case.k, test_case.n, m}, make_operand(x, m, test_case.k, false),
                             make_operand(dy, m, test_case.n, false), dw);
  std::vector<char> workspace(get_split_k_workspace_bytes({1, test_case.k, test_case.n, m, 1, true, sizeof(float)}));
  wgrad.workspace = {workspace.data(), workspace.size()};
  for (const GemmProblem& problem : {forward, dgrad, wgrad}) run_gemm(problem, {}, pool);
  expect(y == expected_y, "y");
  expect(dx == expected_dx, "dx");
  expect(dw == expected_dw, "dw");
  check_gate_and_combine(forward, expected_y, pool);
  if (!forces_configs) return;
  check_every_config(forward, y, expected_y, pool);
  check_every_config(dgrad, dx, expected_dx, pool);
}

void run_all_checks(int quantized_case_count) {
  const TestCase cases[] = {{150, 262, {200, 0, 7, 1}}, {300, 1200, {2, 3, 20}}, {20, 34, {5000, 9}}, {300, 4, {900}}};
  WorkerPool workers(4);
  for (const TestCase& test_case : cases) check_case(test_case, workers.get_pool());
  check_case({70, 20, {200, 0, 7, 1}}, workers.get_pool(), true);
  check_case({30, 70, {200, 0, 7, 1}}, workers.get_pool(), true);
  check_quantized_gemms(quantized_case_count, workers.get_pool());

  // The callers occupy every pool thread, as they may under XLA, so they must not wait for queued tasks.
  std::vector<std::future<void>> futures;
  for (const TestCase& test_case : cases) {
    auto task = std::make_shared<std::packaged_task<void()>>([&] { check_case(test_case, workers.get_pool()); });
    futures.push_back(task->get_future());
    workers.schedule([task] { (*task)(); });
  }
  for (std::future<void>& future : futures) future.get();
  std::printf("%s: all results are correct\n", get_instruction_set().name);
}

}  // namespace
}  // namespace jaxgemm::cpu

// argv[1] is the number of random quantised GEMMs.
int main(int argc, char** argv) { jaxgemm::cpu::run_all_checks(argc > 1 ? std::atoi(argv[1]) : 40); }
