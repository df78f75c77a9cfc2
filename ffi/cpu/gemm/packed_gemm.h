// The general GEMM kernel: cache blocking and packing around the microkernel, for any RegisterTile.
//
// K is divided into K blocks (kc), and each of those into N blocks (nc) of micro-panels. An N block of b is packed
// once, and stays in cache while every micro-panel of a multiplies it. Meanwhile the next block is prefetched.
#pragma once

#include "cpu/gemm/epilogue.h"
#include "cpu/gemm/microkernel.h"
#include "cpu/gemm/pack.h"
#include "cpu/gemm/workspace.h"
#include "cpu/kernel_table.h"
#include "cpu/quantized/dequantize.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

template <class Tile>
class PackedGemm {
  using Math = typename Tile::Math;
  using Accumulator = typename Tile::Accumulator;
  static constexpr int kMr = Tile::kMr;
  static constexpr int kNr = Tile::kNr;
  static constexpr int kKr = Tile::kKr;
  static constexpr int kMaxKSteps = 1024 / sizeof(Accumulator);  // the maximum k step count of a K block
  static constexpr int kKStepAlignment = 16;
  static constexpr int kMaxNc = 2048 / kNr * kNr;
  static constexpr int kMaxNBlockWords = (128 << 10) / sizeof(Accumulator);

  static_assert(kMaxTileRows * get_padded_stride<Accumulator>(kMaxKSteps) * sizeof(Accumulator) <=
                sizeof(KernelWorkspace::packed_a));
  static_assert(2 * kMaxNBlockWords * sizeof(Accumulator) <= sizeof(KernelWorkspace::packed_b));

 public:
  PackedGemm(const TileGemm& gemm, KernelWorkspace& workspace)
      : gemm_(gemm),
        workspace_(workspace),
        packed_a_(reinterpret_cast<Accumulator*>(workspace.packed_a)),
        packed_b_(reinterpret_cast<Accumulator*>(workspace.packed_b)),
        accumulators_(reinterpret_cast<Accumulator*>(workspace.accumulators)),
        accumulator_stride_(get_accumulator_stride<Accumulator, kNr>(gemm)),
        b_element_bytes_(get_dtype_bytes(gemm.b.dtype)) {}

  void run() {
    const int kc = select_kc();
    // With k = 0 there is one empty K block, which zeroes the accumulators.
    int k_begin = 0;
    do {
      const int k_count = min(kc, gemm_.k - k_begin);
      multiply_k_block(k_begin, k_count);
      k_begin += k_count;
    } while (k_begin < gemm_.k);
  }

 private:
  struct KBlock {
    int k_begin, k_count;
    int k_step_count;
    int panel_stride;        // the stride between packed panels of b, in words
    bool is_first, is_last;  // whether this K block starts or ends the tile's whole reduction
    PanelsOfA<Accumulator> a;
  };

  struct NBlock {
    int first_column, column_count;
    int full_panel_columns;   // column_count rounded down to a multiple of nr
    bool is_in_place;         // the first micro-panel of a reads the full panels from the unpacked b
    const Accumulator* bias;  // the upcast bias; null unless this is the last K block
    Accumulator* edge_panel;  // the packed panel of the remaining columns
  };

  // An operand's memory layout, accurate enough for prefetching.
  struct PrefetchLayout {
    uintptr_t base_address;  // 0 if the rows are gathered
    int64_t stride;
    int element_bits;
    bool k_major;

    int64_t count_bytes(int64_t element_count) const { return (element_count * element_bits + 7) >> 3; }
  };

  // With a small m, the prefetched K block of b must still be in cache when it is used, which favours a small kc. But
  // each K block also costs one pass over the accumulators.
  int get_max_k_steps() const {
    if (gemm_.b.k_major || gemm_.m > 16 * kMr) return kMaxKSteps;
    const int block_bytes = (gemm_.m > 4 * kMr ? 192 : 96) << 10;
    const int step_count = block_bytes / (gemm_.n * b_element_bytes_ * kKr) / kKStepAlignment * kKStepAlignment;
    return min(max(step_count, kKStepAlignment), kMaxKSteps);
  }

  // K blocks have about equal sizes, so that each runs long enough to prefetch the next.
  int select_kc() const {
    const int step_count = count_k_steps<Math>(gemm_.k);
    if (step_count <= kKStepAlignment) return gemm_.k;
    const int block_count = ceil_div(step_count, get_max_k_steps());
    return round_up(ceil_div(step_count, block_count), kKStepAlignment) * kKr;
  }

  int select_nc(const KBlock& k_block) const {
    if (gemm_.m <= kMr && can_read_b_in_place(k_block)) return kMaxNc;
    // An N block of a k-major b shares the cache with the next one, which is being prefetched.
    const int word_count = gemm_.b.k_major ? kMaxNBlockWords / 2 : kMaxNBlockWords;
    return min(max(word_count / max(k_block.panel_stride, 1), 1) * kNr, kMaxNc);
  }

  bool can_read_b_in_place(const KBlock& k_block) const {
    return !gemm_.b.k_major && !gemm_.b.gather && !gemm_.quantized_b && k_block.k_count % kKr == 0;
  }

  void multiply_k_block(int k_begin, int k_count) {
    KBlock k_block;
    k_block.k_begin = k_begin;
    k_block.k_count = k_count;
    k_block.k_step_count = count_k_steps<Math>(k_count);
    k_block.panel_stride =
        (gemm_.b.k_major ? round_up(k_block.k_step_count, 2 * kLaneCount<Accumulator>) : k_block.k_step_count + 1) *
        kNr;
    k_block.is_first = gemm_.is_first && k_begin == 0;
    k_block.is_last = gemm_.is_last && k_begin + k_count == gemm_.k;
    const OperandBlock a_block{0, gemm_.m, k_begin, k_count};
    const bool has_low_a_reuse = gemm_.n <= 4 * kNr;
    k_block.a = prepare_a<Math, kMr>(gemm_.a, a_block, has_low_a_reuse, packed_a_);

    // Only the larger operand is prefetched: a k-major b one N block ahead, and an n-major b one K block ahead.
    const bool is_a_larger = has_low_a_reuse && gemm_.m > gemm_.n;
    const int step_count = count_microkernel_steps(k_block, gemm_.n);
    if (is_a_larger) {
      prefetch_next_block(get_prefetch_layout(gemm_.a), a_block, gemm_.m, step_count);
    } else if (!gemm_.b.k_major) {
      prefetch_next_block(get_b_prefetch_layout(), {0, gemm_.n, k_begin, k_count}, gemm_.n, step_count);
    }

    const int nc = select_nc(k_block);
    for (int column = 0; column < gemm_.n; column += nc) {
      const int column_count = min(nc, gemm_.n - column);
      if (!is_a_larger && gemm_.b.k_major) {
        prefetch_next_block(get_b_prefetch_layout(), {column, column_count, k_begin, k_count}, gemm_.n,
                            count_microkernel_steps(k_block, column_count));
      }
      multiply_n_block(k_block, column, column_count);
    }
  }

  int count_microkernel_steps(const KBlock& k_block, int column_count) const {
    return ceil_div(gemm_.m, kMr) * ceil_div(column_count, kNr) * k_block.k_step_count;
  }

  static PrefetchLayout get_prefetch_layout(const MatrixView& view) {
    return {view.gather ? 0 : uintptr_t(view.data), view.stride, 8 * get_dtype_bytes(view.dtype), view.k_major};
  }

  PrefetchLayout get_b_prefetch_layout() const {
    if (!gemm_.quantized_b) return get_prefetch_layout(gemm_.b);
    const EncodedMatrix& values = gemm_.quantized_b->values;
    const int bits = get_dtype_bits(values.dtype);
    const uintptr_t base_address = get_address(values, gemm_.quantized_b->first_row, gemm_.quantized_b->first_column);
    return {base_address, values.column_count * bits / 8, bits, gemm_.b.k_major};
  }

  // Points prefetcher_ at the block that is read after `block`, in an operand of extent mn_extent. After the tile's
  // last block, it prefetches the memory that follows, which usually belongs to the next tile.
  void prefetch_next_block(const PrefetchLayout& layout, const OperandBlock& block, int mn_extent, int step_count) {
    if (!layout.base_address || block.k_count == 0) return;
    const int64_t next_k_begin = int64_t{block.k_begin} + block.k_count;
    if (!layout.k_major) {
      const uintptr_t address = layout.base_address + next_k_begin * layout.stride;
      prefetcher_ =
          Prefetcher(address, block.k_count, int(layout.count_bytes(block.mn_count)), layout.stride, step_count);
      return;
    }
    int64_t mn_begin = block.mn_begin + block.mn_count;
    int64_t k_begin = block.k_begin;
    if (mn_begin == mn_extent) {
      const bool has_next_k_block = next_k_begin < gemm_.k;
      mn_begin = has_next_k_block ? 0 : mn_extent;
      k_begin = has_next_k_block ? next_k_begin : 0;
    }
    const uintptr_t address = layout.base_address + mn_begin * layout.stride + layout.count_bytes(k_begin);
    prefetcher_ =
        Prefetcher(address, block.mn_count, int(layout.count_bytes(block.k_count)), layout.stride, step_count);
  }

  void pack_b(const KBlock& k_block, int first_column, int column_count, Accumulator* panels) {
    const OperandBlock block{first_column, column_count, k_block.k_begin, k_block.k_count};
    if (gemm_.quantized_b) {
      return pack_quantized<Math, kNr>(*gemm_.quantized_b, gemm_.b.k_major, block, panels, k_block.panel_stride,
                                       workspace_);
    }
    if (gemm_.b.k_major) pack_panels_transposed<Math, kNr>(gemm_.b, block, panels, k_block.panel_stride);
    else pack_panels<Math, kNr>(gemm_.b, block, panels, k_block.panel_stride);
  }

  const Accumulator* upcast_bias(int first_column, int column_count) {
    const char* bias = static_cast<const char*>(gemm_.bias.data) + first_column * get_dtype_bytes(gemm_.bias.dtype);
    const MatrixView row{
        bias, gemm_.bias.dtype, 0, nullptr, true, bias + column_count * get_dtype_bytes(gemm_.bias.dtype)};
    pack_rows<UpcastMath<Accumulator>>(row, {0, 1, 0, column_count}, bias_, 0);
    return bias_;
  }

  void multiply_n_block(const KBlock& k_block, int first_column, int column_count) {
    NBlock n_block;
    n_block.first_column = first_column;
    n_block.column_count = column_count;
    n_block.full_panel_columns = column_count / kNr * kNr;
    n_block.is_in_place = can_read_b_in_place(k_block);
    const bool packs_full_panels = !n_block.is_in_place || gemm_.m > kMr;
    n_block.edge_panel = packed_b_ + (packs_full_panels ? column_count / kNr * k_block.panel_stride : 0);
    if (!n_block.is_in_place) {
      pack_b(k_block, first_column, column_count, packed_b_);
    } else if (n_block.full_panel_columns < column_count) {
      pack_b(k_block, first_column + n_block.full_panel_columns, column_count - n_block.full_panel_columns,
             n_block.edge_panel);
    }

    n_block.bias = k_block.is_last && gemm_.bias.data ? upcast_bias(first_column, column_count) : nullptr;

    MicrokernelParams<Accumulator> params;
    params.k_step_count = k_block.k_step_count;
    params.a = k_block.a.data;
    params.a_row_stride = k_block.a.row_stride;
    params.a_k_stride = k_block.a.k_stride;
    params.a_panel_stride = 0;
    params.packed_b_stride = k_block.panel_stride;
    params.b = gemm_.b.data + k_block.k_begin * gemm_.b.stride + first_column * b_element_bytes_;
    params.b_row_stride = gemm_.b.stride;
    params.b_k_stride = kKr * gemm_.b.stride;
    params.initial_values_stride = accumulator_stride_;
    for (int row = 0; row < gemm_.m; row += kMr) {
      multiply_a_panel(k_block, n_block, row, params);
      params.a += k_block.a.panel_stride;
    }
  }

  // Multiplies the micro-panel of a that starts at `row` by one N block.
  void multiply_a_panel(const KBlock& k_block, const NBlock& n_block, int row, MicrokernelParams<Accumulator>& params) {
    const int row_count = min(kMr, gemm_.m - row);
    // With a single K block, every micro-panel reuses the same accumulator buffer, which stays in L1.
    Accumulator* const accumulators = k_block.is_first && k_block.is_last
                                          ? accumulators_
                                          : accumulators_ + row * accumulator_stride_ + n_block.first_column;
    auto set_output_to_accumulators = [&](int column) {
      params.initial_values = k_block.is_first ? nullptr : accumulators + column;
      params.bias = n_block.bias ? n_block.bias + column : nullptr;
      params.output = reinterpret_cast<char*>(accumulators + column);
      params.output_row_stride = accumulator_stride_ * sizeof(Accumulator);
      params.output_panel_stride = kNr * sizeof(Accumulator);
    };

    // The last K block stores directly to the result, if a microkernel instantiation writes result_type.
    const int result_bytes = get_dtype_bytes(gemm_.result_type);
    const bool reads_in_place = n_block.is_in_place && row == 0;
    const bool can_downcast = row_count == kMr && !reads_in_place;
    const bool stores_directly = k_block.is_last && (result_bytes == sizeof(Accumulator) || can_downcast);

    if (n_block.full_panel_columns > 0) {
      params.panel_count = n_block.full_panel_columns / kNr;
      params.packed_b = packed_b_;
      set_output_to_accumulators(0);
      if (stores_directly) {
        params.output = gemm_.result + row * gemm_.result_stride + n_block.first_column * result_bytes;
        params.output_row_stride = gemm_.result_stride;
        params.output_panel_stride = kNr * result_bytes;
      }
      if (stores_directly && can_downcast) multiply_and_downcast<Tile>(params, gemm_.result_type, prefetcher_);
      else if (!reads_in_place) multiply_packed<Tile>(params, row_count, Tile::kNrVectors, prefetcher_);
      else if (gemm_.m > kMr) multiply_and_pack<Tile>(params, gemm_.b.dtype, prefetcher_);
      else multiply_in_place<Tile>(params, row_count, gemm_.b.dtype, prefetcher_);
    }
    if (n_block.full_panel_columns < n_block.column_count) {
      params.panel_count = 1;
      params.packed_b = n_block.edge_panel;
      set_output_to_accumulators(n_block.full_panel_columns);
      const int vector_count = ceil_div(n_block.column_count - n_block.full_panel_columns, kLaneCount<Accumulator>);
      multiply_packed<Tile>(params, row_count, vector_count, prefetcher_);
    }
    const int stored_columns = stores_directly ? n_block.full_panel_columns : 0;
    if (k_block.is_last && stored_columns < n_block.column_count) {
      const Region region{row, row_count, n_block.first_column + stored_columns, n_block.column_count - stored_columns};
      store_result(gemm_, region, accumulators + stored_columns, accumulator_stride_);
    }
  }

  const TileGemm& gemm_;
  KernelWorkspace& workspace_;
  Accumulator* const packed_a_;
  Accumulator* const packed_b_;
  Accumulator* const accumulators_;
  const int accumulator_stride_;
  const int b_element_bytes_;
  Prefetcher prefetcher_;
  Accumulator bias_[kMaxNc];
};

template <class Tile>
__attribute__((noinline)) void run_packed_gemm(const TileGemm& gemm, void* workspace) {
  PackedGemm<Tile>(gemm, *static_cast<KernelWorkspace*>(workspace)).run();
}

template <class Tile>
constexpr KernelEntry make_packed_gemm_entry(const char* name) {
  KernelEntry entry{};
  entry.name = name;
  entry.block_sizes = {Tile::kMr, Tile::kNr, Tile::kKr, kMaxTileRows / Tile::kMr * Tile::kMr};
  entry.workspace_bytes = sizeof(KernelWorkspace);
  entry.is_batch_invariant = true;
  entry.can_implement = [](const GemmProblem& problem) { return matches_operand_types<typename Tile::Math>(problem); };
  entry.run_tile = run_packed_gemm<Tile>;
  return entry;
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
