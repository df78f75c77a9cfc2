// Random quantised GEMMs on every CPU config, as a part of cpu_without_xla. No array has padding, so that
// AddressSanitizer detects a read past its end.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "cpu/gemm_driver.h"
#include "cpu/scheduler/split_k.h"

namespace jaxgemm::cpu {
namespace {

// `value` must be zero, or normal in the target format.
uint64_t encode_float(double value, int exponent_bits, int fraction_bits) {
  if (value == 0) return 0;
  int exponent;
  const double fraction = 2 * std::frexp(std::abs(value), &exponent) - 1;
  const uint64_t biased_exponent = exponent - 2 + (1 << (exponent_bits - 1));
  const uint64_t sign_and_exponent = uint64_t{value < 0} << exponent_bits | biased_exponent;
  return sign_and_exponent << fraction_bits | uint64_t(std::ldexp(fraction, fraction_bits));
}

uint64_t encode_value(double value, DType format) {
  switch (format) {
    case DType::f16: return encode_float(value, 5, 10);
    case DType::bf16: return encode_float(value, 8, 7);
    case DType::f32: return encode_float(value, 8, 23);
    case DType::f64: return encode_float(value, 11, 52);
    case DType::e4m3: return encode_float(value, 4, 3);
    case DType::e5m2: return encode_float(value, 5, 2);
    case DType::e2m1: return encode_float(value, 2, 1);
    case DType::e8m0: return encode_float(value, 8, 0);
    case DType::int8:
    case DType::uint8:
    case DType::int32:
    case DType::int4:
    case DType::uint4: break;
  }
  return uint64_t(int64_t(value));
}

struct EncodedArray {
  std::vector<double> decoded;
  std::vector<uint8_t> bytes;

  template <class Generator>
  EncodedArray(DType format, size_t element_count, Generator generate)
      : decoded(element_count), bytes(ceil_div(element_count * get_dtype_bits(format), 8)) {
    const int bits = get_dtype_bits(format);
    for (size_t i = 0; i < element_count; ++i) {
      decoded[i] = generate();
      const uint64_t encoded = encode_value(decoded[i], format);
      if (bits == 4) bytes[i / 2] |= (encoded & 0xf) << (i % 2 * 4);
      else std::memcpy(&bytes[i * bits / 8], &encoded, bits / 8);
    }
  }
};

class RandomSampler {
 public:
  explicit RandomSampler(int seed) : engine_(seed) {}

  template <class T>
  T sample_choice(std::initializer_list<T> choices) {
    return choices.begin()[engine_() % choices.size()];
  }

  int sample_integer(int min_value, int max_value) { return min_value + int(engine_() % (max_value - min_value + 1)); }

  // With these values and power-of-two scales, each weight is exact in bf16, and each sum below 2^22 is exact in f32.
  EncodedArray sample_integer_array(DType format, size_t element_count) {
    const bool has_8_or_more_bits = format == DType::int8 || format == DType::uint8 || format == DType::int32;
    const int max_value = has_8_or_more_bits ? 127 : format == DType::uint4 ? 15 : format == DType::e2m1 ? 4 : 7;
    const int min_value = format == DType::uint4 || format == DType::uint8 ? 0
                          : format == DType::e2m1                          ? -4
                                                                           : -max_value - 1;
    return EncodedArray(format, element_count, [&] { return sample_integer(min_value, max_value); });
  }

 private:
  std::mt19937 engine_;
};

QuantizationParams sample_quantization(RandomSampler& sampler, bool k_major) {
  using F = DType;
  QuantizationParams quantization{};
  quantization.values =
      sampler.sample_choice({F::int8, F::int4, F::int4, F::uint4, F::uint4, F::e4m3, F::e5m2, F::e2m1});
  quantization.scales.dtype =
      sampler.sample_choice({F::f32, F::f32, F::bf16, F::f16, F::f64, F::e8m0, F::e4m3, F::e5m2});
  quantization.zero_points.dtype =
      sampler.sample_choice({F::uint4, F::int4, F::int8, F::uint4, F::int4, F::int8, F::f16, F::bf16, F::f32, F::f64,
                             F::e4m3, F::e5m2, F::e2m1, F::uint8, F::int32});
  const int block_k = sampler.sample_choice({16, 16, 32, 32, 32, 48, 64, 96, 128, 1 << 30, 1, 11});
  const int block_n = sampler.sample_choice({1, 1, 1, 3, 32, 1 << 30});
  quantization.block_rows = k_major ? block_n : block_k;
  quantization.block_columns = k_major ? block_k : block_n;
  return quantization;
}

void check_random_gemm(int seed, const ThreadPool& pool) {
  RandomSampler sampler(seed);
  // The largest k exceeds kQuantizedGemvMaxKc, and the largest n exceeds kQuantizedKnNc.
  const int k = sampler.sample_choice({1, 31, 32, 96, 131, 160, 192, 290, 8258});
  const int n = k > 1000 ? sampler.sample_choice({5, 47})
                : k < 40 ? sampler.sample_choice({1, 66, 4102})
                         : sampler.sample_choice({7, 47, 38, 270});
  const std::vector<int> sizes{sampler.sample_integer(1, 2), sampler.sample_choice({0, 1, 3, 4, 7, 25})};
  const bool is_dense = sampler.sample_integer(0, 3) == 0;
  const int group_count = is_dense ? 1 : 2;
  const int m = is_dense ? sizes[0] : sizes[0] + sizes[1];
  const bool k_major = sampler.sample_choice({false, true});
  const int rows = k_major ? n : k;
  const int columns = k_major ? k : n;
  const auto [dtype, row_format] = sampler.sample_choice<std::pair<DType, DType>>({{DType::bf16, DType::bf16},
                                                                                   {DType::bf16, DType::bf16},
                                                                                   {DType::f16, DType::f16},
                                                                                   {DType::f32, DType::f32},
                                                                                   {DType::f64, DType::f64}});

  QuantizationParams quantization = sample_quantization(sampler, k_major);
  const bool has_zero_points = sampler.sample_integer(0, 2) == 0;
  const int scale_rows = ceil_div(rows, quantization.block_rows);
  const int scale_columns = ceil_div(columns, quantization.block_columns);
  const size_t block_count = group_count * scale_rows * scale_columns;
  const EncodedArray x(row_format, m * k, [&] { return sampler.sample_integer(-3, 3); });
  const EncodedArray values = sampler.sample_integer_array(quantization.values, group_count * k * n);
  const EncodedArray scales(quantization.scales.dtype, block_count,
                            [&] { return sampler.sample_choice({0.25, 0.5, 1.0}); });
  const EncodedArray zero_points = sampler.sample_integer_array(quantization.zero_points.dtype, block_count);
  quantization.scales.data = scales.bytes.data();
  if (has_zero_points) quantization.zero_points.data = zero_points.bytes.data();

  std::vector<double> expected(m * n);
  for (int i = 0; i < group_count * rows; ++i) {
    const int group = i / rows;
    const int row = i % rows;
    for (int column = 0; column < columns; ++column) {
      const int block =
          (group * scale_rows + row / quantization.block_rows) * scale_columns + column / quantization.block_columns;
      const double zero_point = has_zero_points ? zero_points.decoded[block] : 0;
      const double weight = (values.decoded[i * columns + column] - zero_point) * scales.decoded[block];
      const int k_index = k_major ? column : row;
      const int n_index = k_major ? row : column;
      for (int result_row = group * sizes[0]; result_row < (group == 0 ? sizes[0] : m); ++result_row) {
        expected[result_row * n + n_index] += x.decoded[result_row * k + k_index] * weight;
      }
    }
  }

  GemmProblem problem{};
  problem.shape = {m, n, k};
  problem.a = {x.bytes.data(), dtype, 1, m, k, true, nullptr, {}};
  problem.b = {values.bytes.data(), dtype, group_count, rows, columns, k_major, nullptr, quantization};
  problem.layers = {nullptr, 1};
  problem.groups = {GroupedAxis::m, is_dense, group_count, group_count, sizes.data(), nullptr};
  std::vector<char> workspace(
      get_split_k_workspace_bytes({1, m, n, k, group_count, false, get_dtype_bytes(problem.get_accumulator_dtype())}));
  problem.workspace = {workspace.data(), workspace.size()};
  // The first run uses the default config, and logs the candidate configs.
  std::vector<std::string> configs{""};
  for (size_t index = 0; index < configs.size(); ++index) {
    std::vector<float> f32_result(m * n, NAN);
    std::vector<double> f64_result(m * n, NAN);
    problem.result = {dtype == DType::f64 ? static_cast<void*>(f64_result.data()) : f32_result.data(),
                      problem.get_accumulator_dtype(), 1, true};
    run_gemm(problem, {configs[index], "quantized"}, pool);
    const LaunchRecord launch = take_launches().at(0);
    for (const std::string& candidate : launch.candidates) {
      if (index == 0 && candidate != launch.config) configs.push_back(candidate);
    }
    if (dtype != DType::f64) f64_result.assign(f32_result.begin(), f32_result.end());
    if (f64_result == expected) continue;
    std::fprintf(stderr, "incorrect result: quantised GEMM with seed %d, config %s\n", seed, launch.config.c_str());
    std::exit(1);
  }
}

}  // namespace

void check_quantized_gemms(int case_count, const ThreadPool& pool) {
  for (int seed = 0; seed < case_count; ++seed) check_random_gemm(seed, pool);
}

}  // namespace jaxgemm::cpu
