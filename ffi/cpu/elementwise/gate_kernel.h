// The gated activation and its gradients, over a contiguous span of elements.
#pragma once

#include "cpu/simd/elements.h"
#include "cpu/simd/transcendental.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

// Every smooth activation of a gate value g has the form g * p(g), where p is the gating factor.
template <class Accumulator>
struct GatingFactor {
  NativeVector<Accumulator> p;
  NativeVector<Accumulator> g_dp;  // g * p'(g)
};

template <class Accumulator, Activation kActivation>
JAXGEMM_INLINE GatingFactor<Accumulator> compute_gating_factor(NativeVector<Accumulator> g, Accumulator alpha) {
  // p(g) is exactly 0 or 1 well before |g| reaches kSaturationBound. Clamping avoids 0 * Inf in the derivative.
  constexpr Accumulator kSaturationBound = 1e4;
  if constexpr (kActivation == Activation::silu) {
    const NativeVector<Accumulator> z = alpha * g;
    const NativeVector<Accumulator> p = sigmoid<Accumulator>(z);
    return {p, clamp_symmetric(z, kSaturationBound) * p * (1 - p)};
  } else if constexpr (kActivation == Activation::gelu_tanh) {
    // (1 + tanh(z)) / 2 = sigmoid(2 z)
    const NativeVector<Accumulator> x = clamp_symmetric(g, kSaturationBound);
    const NativeVector<Accumulator> linear_term = Accumulator(1.5957691216057308) * x;
    const NativeVector<Accumulator> cubic_term = linear_term * Accumulator(0.044715) * x * x;
    const NativeVector<Accumulator> p = sigmoid<Accumulator>(linear_term + cubic_term);
    return {p, (linear_term + 3 * cubic_term) * p * (1 - p)};
  } else {
    static_assert(kActivation == Activation::gelu);
    const NativeVector<Accumulator> x = clamp_symmetric(g, kSaturationBound);
    const NativeVector<Accumulator> p = Accumulator(0.5) * erfc<Accumulator>(x * Accumulator(-0.7071067811865476));
    const NativeVector<Accumulator> density =
        Accumulator(0.3989422804014327) * exp<Accumulator>(Accumulator(-0.5) * x * x);
    return {p, x * density};
  }
}

template <class Accumulator>
struct ActivationResult {
  NativeVector<Accumulator> value, derivative;
};

// The relu instantiation also computes relu2, since both are memory-bound.
template <class Accumulator, Activation kActivation>
JAXGEMM_INLINE ActivationResult<Accumulator> compute_activation(NativeVector<Accumulator> g, Accumulator alpha,
                                                                bool is_squared) {
  if constexpr (kActivation == Activation::relu) {
    const NativeVector<Accumulator> rectified = clamp_min(g, Accumulator(0));
    if (is_squared) return {rectified * rectified, 2 * rectified};
    // In lanes where g > 0 is false, `rectified` is 0 or NaN, and so is the derivative.
    return {rectified, g > 0 ? splat(Accumulator(1)) : rectified};
  } else {
    const GatingFactor<Accumulator> factor = compute_gating_factor<Accumulator, kActivation>(g, alpha);
    return {g * factor.p, factor.p + factor.g_dp};
  }
}

template <class Element, Activation kActivation>
class GateKernel {
  using Accumulator = typename Element::Accumulator;
  using ValueVector = NativeVector<Accumulator>;
  static constexpr int kLanes = kLaneCount<Accumulator>;
  static constexpr int kStepBytes = kLanes * Element::kBytes;

 public:
  explicit GateKernel(const GateSpan& span)
      : gates_(static_cast<const char*>(span.gates)),
        ups_(static_cast<const char*>(span.ups)),
        byte_count_(span.element_count * Element::kBytes),
        is_interleaved_(span.gate.layout == GateLayout::interleaved),
        has_up_(span.gate.layout != GateLayout::none),
        is_squared_(span.gate.activation == Activation::relu2),
        alpha_(Accumulator(span.gate.alpha)),
        limit_(Accumulator(span.gate.limit)),
        limit_after_activation_(span.gate.limit_after_activation),
        up_offset_(Accumulator(span.gate.up_offset)) {}

  JAXGEMM_INLINE void run_forward(void* result) const {
    for_each_vector([&](int64_t offset, int64_t byte_count) __attribute__((always_inline)) {
      const Factors factors = compute_factors(load_pair(offset, byte_count));
      store_downcast<Element>(static_cast<char*>(result) + offset, factors.activated * factors.up, byte_count);
    });
  }

  JAXGEMM_INLINE Accumulator run_backward(const GateGradientSpan gradients) const {
    const Accumulator weight = Accumulator(gradients.weight);
    ValueVector dot_product = {};
    for_each_vector([&](int64_t offset, int64_t byte_count) __attribute__((always_inline)) {
      const GateUpPair input = load_pair(offset, byte_count);
      const Factors factors = compute_factors(input);
      const ValueVector unweighted_cotangent =
          load_upcast<Element>(static_cast<const char*>(gradients.cotangent) + offset, byte_count);
      if (gradients.scaled_activation) {
        // Rounded to Element, as the down-projection received it in the forward pass.
        const ValueVector activation = Element::upcast(Element::downcast(factors.activated * factors.up));
        dot_product += activation * unweighted_cotangent;
        store_downcast<Element>(static_cast<char*>(gradients.scaled_activation) + offset, weight * activation,
                                byte_count);
      }
      const ValueVector cotangent = weight * unweighted_cotangent;
      // A smooth activation's derivative is below 2, so derivative / 2 * up cannot overflow before a small cotangent
      // scales it.
      const ValueVector half_gradient = Accumulator(0.5) * factors.derivative * factors.up * cotangent;
      const auto is_up_clamped = (input.up > limit_) | (input.up < -limit_);
      GateUpPair gradient;
      gradient.gate = factors.unclamped_gate > limit_ ? ValueVector{} : 2 * half_gradient;
      gradient.up = is_up_clamped ? ValueVector{} : factors.activated * cotangent;
      store_pair(static_cast<char*>(gradients.gates), static_cast<char*>(gradients.ups), offset, byte_count, gradient);
    });
    return sum_lanes<Accumulator>(dot_product);
  }

 private:
  struct GateUpPair {
    ValueVector gate, up;
  };

  // The compiler eliminates the fields that a caller does not use.
  struct Factors {
    ValueVector activated, derivative, up;
    ValueVector unclamped_gate;  // the value that is compared with limit_ on the gate side
  };

  // Calls visit(byte offset, valid byte count) for each vector of results.
  template <class Visitor>
  JAXGEMM_INLINE void for_each_vector(Visitor visit) const {
    int64_t offset = 0;
    for (; offset + kStepBytes <= byte_count_; offset += kStepBytes) {
      // The hardware prefetcher does not predict the jumps between the gate and up halves of rows.
      constexpr int kPrefetchDistance = 4096;
      __builtin_prefetch(gates_ + offset + kPrefetchDistance);
      __builtin_prefetch(ups_ + offset + kPrefetchDistance);
      visit(offset, kStepBytes);
    }
    if (offset < byte_count_) visit(offset, byte_count_ - offset);
  }

  JAXGEMM_INLINE Factors compute_factors(const GateUpPair& input) const {
    const ValueVector g = limit_after_activation_ ? input.gate : clamp_max(input.gate, limit_);
    const ActivationResult<Accumulator> activated =
        compute_activation<Accumulator, kActivation>(g, alpha_, is_squared_);
    const ValueVector up = has_up_ ? clamp_symmetric(input.up, limit_) + up_offset_ : splat(Accumulator(1));
    Factors factors{activated.value, activated.derivative, up, input.gate};
    if (limit_after_activation_) {
      factors.unclamped_gate = factors.activated;
      factors.activated = clamp_max(factors.activated, limit_);
    }
    return factors;
  }

  JAXGEMM_INLINE GateUpPair load_pair(int64_t offset, int64_t byte_count) const {
    if (!is_interleaved_)
      return {load_upcast<Element>(gates_ + offset, byte_count), load_upcast<Element>(ups_ + offset, byte_count)};
    const ValueVector first_vector = load_upcast<Element>(gates_ + 2 * offset, 2 * byte_count);
    const ValueVector second_vector =
        load_upcast<Element>(gates_ + 2 * offset + kStepBytes, 2 * byte_count - kStepBytes);
    return {shuffle<Accumulator, DeinterleavePattern<0>>(first_vector, second_vector),
            shuffle<Accumulator, DeinterleavePattern<1>>(first_vector, second_vector)};
  }

  JAXGEMM_INLINE void store_pair(char* gates, char* ups, int64_t offset, int64_t byte_count,
                                 const GateUpPair& pair) const {
    if (is_interleaved_) {
      store_downcast<Element>(gates + 2 * offset, interleave<Accumulator, 0>(pair.gate, pair.up), 2 * byte_count);
      store_downcast<Element>(gates + 2 * offset + kStepBytes, interleave<Accumulator, 1>(pair.gate, pair.up),
                              2 * byte_count - kStepBytes);
    } else {
      store_downcast<Element>(gates + offset, pair.gate, byte_count);
      if (has_up_) store_downcast<Element>(ups + offset, pair.up, byte_count);
    }
  }

  const char* gates_;
  const char* ups_;
  int64_t byte_count_;
  bool is_interleaved_, has_up_, is_squared_;
  Accumulator alpha_, limit_;
  bool limit_after_activation_;
  Accumulator up_offset_;
};

// Calls function(kernel) with the GateKernel for the span's element type and activation.
template <class Function>
void dispatch_gate_kernel(const GateSpan& span, Function function) {
  dispatch_element(span.dtype, [&](auto element) {
    using Element = decltype(element);
    switch (span.gate.activation) {
      case Activation::silu: return function(GateKernel<Element, Activation::silu>(span));
      case Activation::gelu: return function(GateKernel<Element, Activation::gelu>(span));
      case Activation::gelu_tanh: return function(GateKernel<Element, Activation::gelu_tanh>(span));
      case Activation::relu:
      case Activation::relu2: return function(GateKernel<Element, Activation::relu>(span));
    }
  });
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
