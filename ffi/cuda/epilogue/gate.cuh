// The gated activation and its gradients for one chunk. The swiglu kernels and the GEMM epilogues share this code.
#pragma once

#include "cuda/epilogue/activations.cuh"
#include "cuda/epilogue/gate_up.cuh"

namespace jaxgemm::cuda {

// Holds the intermediate values of both the forward and the backward pass; the compiler eliminates the unused ones.
// kPlainSwiglu requires has_plain_swiglu, and takes fewer instructions.
template <class T, bool kPlainSwiglu = false>
class GateEvaluator {
  using Real = Accumulator<T>;
  static constexpr int kLength = kChunkLength<T>;

 public:
  __device__ GateEvaluator(const Gate& gate, const GateUp<T>& input)
      : limit_(gate.limit), up_offset_(gate.up_offset), layout_(kPlainSwiglu ? GateLayout::halves : gate.layout) {
    AccumulatorChunk<T> gates;
    input.upcast(gates, ups_, layout_);
    if (layout_ == GateLayout::none) {
      // Makes compute_up_factor return 1.
      ups_ = {};
      up_offset_ = 1;
    }
    if constexpr (kPlainSwiglu) {
      apply_activation(gate, gates, [](Real g) { return Activations<T>::silu(g, 1); });
    } else {
      Activations<T>::dispatch_activation(gate, [&](auto function) { apply_activation(gate, gates, function); });
    }
  }

  __device__ AccumulatorChunk<T> compute_value() const {
    AccumulatorChunk<T> result;
#pragma unroll
    for (int i = 0; i < kLength; ++i) result[i] = activated_[i] * compute_up_factor(i);
    return result;
  }

  // The gradient is zero for a value greater than the limit, and unchanged for a value equal to it.
  __device__ GateUp<T> compute_gradients(const AccumulatorChunk<T>& cotangent) const {
    AccumulatorChunk<T> d_gates;
    AccumulatorChunk<T> d_ups;
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      // Half of the derivative is below 1, or below the activation for relu2. So this intermediate overflows only if
      // the forward result did, even when the cotangent is small.
      const Real half_derivative = Real(0.5) * derivatives_[i] * compute_up_factor(i);
      d_gates[i] = exceeds_limit(limit_inputs_[i]) ? 0 : half_derivative * cotangent[i] * 2;
      d_ups[i] = exceeds_limit(abs(ups_[i])) ? 0 : activated_[i] * cotangent[i];
    }
    return GateUp<T>::downcast(d_gates, d_ups, layout_);
  }

 private:
  template <class Function>
  __device__ __forceinline__ void apply_activation(const Gate& gate, const AccumulatorChunk<T>& gates,
                                                   Function function) {
    const Real input_limit = gate.limit_after_activation ? Real(INFINITY) : limit_;
    const Real output_limit = gate.limit_after_activation ? limit_ : Real(INFINITY);
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      const Real g = apply_limit(gates[i], input_limit);
      const auto activated = function(g);
      activated_[i] = apply_limit(activated.value, output_limit);
      derivatives_[i] = activated.derivative;
      limit_inputs_[i] = gate.limit_after_activation ? activated.value : gates[i];
    }
  }

  __device__ static Real apply_limit(Real x, Real limit) { return kPlainSwiglu ? x : min_nan(x, limit); }
  __device__ bool exceeds_limit(Real x) const { return !kPlainSwiglu && x > limit_; }
  __device__ Real compute_up_factor(int i) const { return kPlainSwiglu ? ups_[i] : clip(ups_[i], limit_) + up_offset_; }

  // The values that are compared with the limit: the gate values or their activations.
  AccumulatorChunk<T> limit_inputs_;
  AccumulatorChunk<T> ups_;
  AccumulatorChunk<T> activated_;
  AccumulatorChunk<T> derivatives_;
  Real limit_;
  Real up_offset_;
  GateLayout layout_;
};

template <class T>
struct GateGradients {
  GateUp<T> pre_activation;
  Chunk<T> scaled_activation;
  AccumulatorChunk<T> weight_terms;  // their sum over a row is the gradient of the row's routing weight
};

// With h the activation, w the routing weight and s = dy @ w_down^T the cotangent: dh = w s, dw = h . s, and the
// down-projection's gradient is (w h)^T @ dy. So no [rows, D] array is saved or materialised.
template <class T, bool kPlainSwiglu>
__device__ __forceinline__ GateGradients<T> compute_gate_gradients(const Gate& gate, const GateUp<T>& input,
                                                                   const Chunk<T>& cotangent,
                                                                   const AccumulatorChunk<T>& weights) {
  const GateEvaluator<T, kPlainSwiglu> evaluator(gate, input);
  // The activation is rounded to T, as in the forward pass.
  AccumulatorChunk<T> activation = Chunk<T>::downcast(evaluator.compute_value()).upcast();
  AccumulatorChunk<T> d_activation = cotangent.upcast();
  AccumulatorChunk<T> weight_terms;
#pragma unroll
  for (int i = 0; i < kChunkLength<T>; ++i) {
    weight_terms[i] = activation[i] * d_activation[i];
    activation[i] *= weights[i];
    d_activation[i] *= weights[i];
  }
  return {evaluator.compute_gradients(d_activation), Chunk<T>::downcast(activation), weight_terms};
}

}  // namespace jaxgemm::cuda
