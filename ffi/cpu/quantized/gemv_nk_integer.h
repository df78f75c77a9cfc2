// The GEMV kernel for a 16-bit a and 4-bit weights stored as [N, K]: exact integer dot products of a in fixed point
// with the packed weights, which are read in place. It needs x86's byte multiply-add, so AVX2 or later.
#pragma once

#include "cpu/quantized/fixed_point.h"
#include "cpu/quantized/gemv_nk.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

// Each row of a needs its own pass over the weights, so the f32 kernel is faster for m > kIntegerGemvMc.
constexpr int kIntegerGemvMc = 2;

// The largest weight, after adding FormatEntry::unsigned_offset, for which a lane's dot product fits 32 bits.
constexpr int kMaxUnsignedWeight = 24;

// One k step of a row of a: the operand for one vector of packed weights.
struct FixedPointStep {
  FixedPointVector a;
  U32Vector offset_correction;  // a.mantissa_sum * FormatEntry::unsigned_offset
  I32Vector lane_blocks;        // each lane's quantisation block, relative to first_block
  int first_block;
  int byte_offset;  // the offset of the step's weights within a row of the K block
};

struct FixedPointRow {
  const FixedPointStep *begin, *end;
};

class FixedPointRows {
 public:
  // Converts a K block of a into workspace.packed_b. Returns false if convert_to_fixed_point does, or if the residuals
  // need so many extra steps that f32 is faster.
  bool convert_rows(const TileGemm& gemm, const PackedRows& packed_a, int first_column, KernelWorkspace& workspace) {
    const QuantizedView& b = *gemm.quantized_b;
    // A lane's dot product must fit 32 bits. An 8-bit zero point raises the largest weight to 263.
    mantissa_bits_ = b.zero_points.data && get_dtype_bits(b.zero_points.dtype) == 8 ? 19 : 22;
    unsigned_offset_ = get_format_entry(b.values.dtype).unsigned_offset;
    next_step_ = reinterpret_cast<FixedPointStep*>(workspace.packed_b);
    const int step_count = ceil_div(packed_a.k_count, kNibblesPerVector);
    static_assert(kIntegerGemvMc * 2 * (kQuantizedGemvMaxKc / kNibblesPerVector + 1) * sizeof(FixedPointStep) <=
                  sizeof(workspace.packed_b));

    uint16_t block_indices[kQuantizedGemvMaxKc / kMinBlockSize];  // one per kMinBlockSize elements
    for_each_block(first_column, packed_a.k_count, b.block_columns, [&](int begin, int end, int block) {
      for (int k_index = begin; k_index < end; k_index += kMinBlockSize) block_indices[k_index / kMinBlockSize] = block;
    });

    for (int row = 0; row < gemm.m; ++row) {
      rows_[row].begin = next_step_;
      const FixedPointStep* const step_limit = next_step_ + step_count + step_count / 2 + 1;
      for (int k_index = 0; k_index < packed_a.k_count; k_index += kNibblesPerVector) {
        const float* source = packed_a.data + row * packed_a.stride + k_index;
        if (!append_steps(source, k_index, packed_a.k_count - k_index, block_indices + k_index / kMinBlockSize,
                          step_limit))
          return false;
      }
      rows_[row].end = next_step_;
    }
    return true;
  }

  const FixedPointRow& operator[](int row) const { return rows_[row]; }

 private:
  // Appends one step for the next min(valid_count, kNibblesPerVector) elements, and more until no residual is left.
  bool append_steps(const float* source, int k_index, int valid_count, const uint16_t* block_indices,
                    const FixedPointStep* step_limit) {
    F32Vector elements[kNibblesPerLane];
    for (int i = 0; i < kNibblesPerLane; ++i) {
      elements[i] = i * kLaneCount<float> < valid_count ? load<F32Vector>(source + i * kLaneCount<float>) : F32Vector{};
    }
    deinterleave_vectors<float>(elements);
    // A padding lane holds zeros, and uses the last valid block index: an out-of-range scale might not be finite.
    I32Vector lane_blocks = {};
    for (int lane = 0; lane < kLaneCount<float>; ++lane) {
      lane_blocks[lane] =
          block_indices[min(lane * kNibblesPerLane, valid_count - 1) / kMinBlockSize] - block_indices[0];
    }

    for (bool has_residual = true; has_residual; ++next_step_) {
      if (next_step_ == step_limit || !convert_to_fixed_point(elements, mantissa_bits_, next_step_->a)) return false;
      next_step_->offset_correction = next_step_->a.mantissa_sum * unsigned_offset_;
      next_step_->lane_blocks = lane_blocks;
      next_step_->first_block = block_indices[0];
      next_step_->byte_offset = k_index / 2;

      I32Vector is_nonzero = {};
      for (const F32Vector& residual : elements) is_nonzero |= residual != 0;
      has_residual = is_any_lane_set(is_nonzero);
    }
    return true;
  }

  int mantissa_bits_;
  uint32_t unsigned_offset_;
  FixedPointStep* next_step_;
  FixedPointRow rows_[kIntegerGemvMc];
};

// Returns, per lane and modulo 2^32, the dot product of a's mantissas with (weight + unsigned_offset).
template <NibbleEncoding kEncoding>
JAXGEMM_INLINE U32Vector multiply_nibbles(const FixedPointVector& a, const char* weights, U32Vector lookup_table) {
  U32Vector nibbles = load<U32Vector>(weights);
  if constexpr (kEncoding == NibbleEncoding::twos_complement) nibbles ^= kNibbleSignBits;
  U32Vector even_weights = nibbles & 0x0f0f0f0f;
  U32Vector odd_weights = (nibbles >> 4) & 0x0f0f0f0f;
  if constexpr (kEncoding == NibbleEncoding::lookup) {
    even_weights = shuffle_bytes(lookup_table, even_weights);
    odd_weights = shuffle_bytes(lookup_table, odd_weights);
  }

  U32Vector sums = {};
  JAXGEMM_UNROLL
  for (int digit = 0; digit < kDigitCount; ++digit) {
    const I16Vector digit_sums =
        multiply_add_bytes(even_weights, a.digits[digit][0]) + multiply_add_bytes(odd_weights, a.digits[digit][1]);
    sums += sum_scaled_pairs(digit_sums, kDigitFactors[digit]);
  }
  return sums;
}

// format.lookup_table plus format.unsigned_offset, replicated in every 128-bit lane.
inline U32Vector make_unsigned_lookup_table(const FormatEntry& format) {
  uint8_t table[kVectorBytes];
  for (int offset = 0; offset < kVectorBytes; offset += kShuffleLaneBytes)
    std::memcpy(table + offset, format.lookup_table, kShuffleLaneBytes);
  return U32Vector(load<NativeVector<uint8_t>>(table) + uint8_t(format.unsigned_offset));
}

// The parameters of compute_integer_dot_products, for one row of a.
struct IntegerDotParams {
  U32Vector lookup_table;
  FixedPointRow row;
  int output_offset;  // the element offset from the first row's accumulators
};

template <NibbleEncoding kEncoding, bool kHasZeroPoints>
__attribute__((noinline)) void compute_integer_dot_products(const IntegerDotParams& params, const StreamRows& streams) {
  F32Vector accumulators[kStreamCount] = {};
  U32Vector integer_sums[kStreamCount];

  auto multiply_step = [&](const FixedPointStep& step, int stream) __attribute__((always_inline)) {
    integer_sums[stream] =
        multiply_nibbles<kEncoding>(step.a, streams.values[stream] + step.byte_offset, params.lookup_table);
    if constexpr (kEncoding != NibbleEncoding::unsigned_integer) integer_sums[stream] -= step.offset_correction;
    if constexpr (kHasZeroPoints) {
      const F32Vector zero_points =
          gather_lanes(streams.row_scales[stream].zero_points + step.first_block, step.lane_blocks);
      integer_sums[stream] -= U32Vector(__builtin_convertvector(zero_points, I32Vector)) * step.a.mantissa_sum;
    }
    add_scheduling_barrier(integer_sums[stream]);
  };
  auto scale_step = [&](const FixedPointStep& step, int stream) __attribute__((always_inline)) {
    const F32Vector unscaled_sums = __builtin_convertvector(I32Vector(integer_sums[stream]), F32Vector) * step.a.scale;
    const F32Vector scales = gather_lanes(streams.row_scales[stream].scales + step.first_block, step.lane_blocks);
    accumulators[stream] = multiply_add<float>(accumulators[stream], unscaled_sums, scales);
    add_scheduling_barrier(accumulators[stream]);
  };

  // Software pipelining: step i is scaled while step i + 1 is multiplied.
  const FixedPointStep* step = params.row.begin;
  const FixedPointStep* const last_step = params.row.end - 1;
  streams.prefetch<kVectorBytes>(step->byte_offset);
  JAXGEMM_UNROLL
  for (int stream = 0; stream < kStreamCount; ++stream) multiply_step(*step, stream);
  for (; step != last_step; ++step) {
    streams.prefetch<kVectorBytes>(step[1].byte_offset);
    JAXGEMM_UNROLL
    for (int stream = 0; stream < kStreamCount; ++stream) {
      scale_step(step[0], stream);
      multiply_step(step[1], stream);
    }
  }
  JAXGEMM_UNROLL
  for (int stream = 0; stream < kStreamCount; ++stream) scale_step(*last_step, stream);

  streams.store_dot_products(accumulators, params.output_offset);
}

using IntegerMicrokernel = void (*)(const IntegerDotParams&, const StreamRows&);

// Only integer formats have zero points here: see can_implement_quantized_gemv.
inline IntegerMicrokernel select_integer_microkernel(NibbleEncoding encoding, bool has_zero_points) {
  constexpr NibbleEncoding kSigned = NibbleEncoding::twos_complement;
  constexpr NibbleEncoding kUnsigned = NibbleEncoding::unsigned_integer;
  if (encoding == kSigned) {
    return has_zero_points ? compute_integer_dot_products<kSigned, true> : compute_integer_dot_products<kSigned, false>;
  }
  if (encoding == kUnsigned) {
    return has_zero_points ? compute_integer_dot_products<kUnsigned, true>
                           : compute_integer_dot_products<kUnsigned, false>;
  }
  return compute_integer_dot_products<NibbleEncoding::lookup, false>;
}

// A K block whose rows of a have no compact fixed-point form is multiplied in f32.
inline void multiply_k_block_integer(const TileGemm& gemm, const Region& region, const PackedRows& packed_a,
                                     bool is_accumulating, KernelWorkspace& workspace) {
  FixedPointRows rows;
  if (!rows.convert_rows(gemm, packed_a, region.first_column, workspace)) {
    return multiply_k_block_f32(gemm, region, packed_a, is_accumulating, workspace);
  }
  const QuantizedView& b = *gemm.quantized_b;
  const FormatEntry& format = get_format_entry(b.values.dtype);
  const IntegerMicrokernel microkernel = select_integer_microkernel(format.nibble_encoding, b.zero_points.data);
  IntegerDotParams params[kIntegerGemvMc];
  for (int row = 0; row < gemm.m; ++row) {
    params[row] = {make_unsigned_lookup_table(format), rows[row],
                   row * get_accumulator_stride<float, kStreamCount>(gemm)};
  }
  RowStreamIterator iterator(b, false, workspace);
  iterator.for_each_row(region, is_accumulating, [&](const StreamRows& streams) {
    for (int row = 0; row < gemm.m; ++row) microkernel(params[row], streams);
  });
}

constexpr KernelEntry make_quantized_gemv_nk_integer_entry(const char* name) {
  KernelEntry entry{};
  entry.name = name;
  entry.block_sizes = {1, kStreamCount, kNibblesPerVector, kIntegerGemvMc};
  entry.workspace_bytes = sizeof(KernelWorkspace);
  entry.can_implement = [](const GemmProblem& problem) {
    if (!can_implement_quantized_gemv_nk(problem)) return false;
    const QuantizationParams& quantization = problem.b.quantization;
    const FormatEntry& format = get_format_entry(quantization.values);
    const bool has_small_nibbles =
        format.nibble_encoding != NibbleEncoding::none && format.max_unsigned_value <= kMaxUnsignedWeight;
    const bool are_rows_byte_aligned = problem.b.columns % 2 == 0;
    return has_small_nibbles && are_rows_byte_aligned && get_dtype_bytes(problem.a.dtype) == 2 &&
           has_small_zero_points(quantization.zero_points.data, quantization.zero_points.dtype);
  };
  entry.is_preferred = [](const GemmProblem& problem, const SubproblemShape& shape, SelectionPolicy policy) {
    return shape.m <= kIntegerGemvMc && shape.k_begin % 2 == 0 &&
           is_quantized_gemv_nk_preferred(problem, shape, policy);
  };
  entry.run_tile = run_with_range_check<run_quantized_gemv_nk<multiply_k_block_integer>>;
  return entry;
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
