// Activation functions and their derivatives.
#pragma once

#include <cutlass/functional.h>

#include "cuda/elements.cuh"
#include "problem/gate.h"

namespace jaxgemm::cuda {

// Unlike fmin and fmax, these propagate NaN.
template <class Real>
__device__ Real min_nan(Real x, Real bound) {
  return cutlass::minimum<Real, true>()(x, bound);
}

template <class Real>
__device__ Real max_nan(Real x, Real bound) {
  return cutlass::maximum<Real, true>()(x, bound);
}

template <class Real>
__device__ Real clip(Real x, Real bound) {
  return max_nan(min_nan(x, bound), -bound);
}

// T is the input and result type, which sets the required precision.
template <class T>
struct Activations {
  using Real = Accumulator<T>;

  struct ActivationResult {
    Real value, derivative;
  };

  // Calls visit(function), where function(g) returns the ActivationResult of gate.activation. This hoists the branch
  // out of the caller's loops.
  template <class Visitor>
  __device__ static void dispatch_activation(const Gate& gate, Visitor visit) {
    switch (gate.activation) {
      case Activation::silu: return visit([alpha = Real(gate.alpha)](Real g) { return silu(g, alpha); });
      case Activation::gelu: return visit([](Real g) { return gelu(g); });
      case Activation::gelu_tanh: return visit([](Real g) { return gelu_tanh(g); });
      case Activation::relu: return visit([](Real g) { return relu(g); });
      case Activation::relu2: return visit([](Real g) { return relu2(g); });
    }
    __builtin_unreachable();  // the handlers reject any other value
  }

  __device__ static ActivationResult silu(Real g, Real alpha) {
    const Real scaled_g = alpha * g;
    const Real cdf = sigmoid(scaled_g);
    return apply_cdf(g, cdf, clip(scaled_g, kSaturationBound) * cdf * (1 - cdf));
  }

 private:
  // The smooth activations are g * cdf(g), so their derivative is cdf(g) + g * pdf(g).
  __device__ static ActivationResult apply_cdf(Real g, Real cdf, Real g_times_pdf) {
    return {g * cdf, cdf + g_times_pdf};
  }

  // Every cdf is exactly 0 or 1 beyond this bound. Clipping g to it avoids 0 * Inf in g * pdf(g).
  static constexpr Real kSaturationBound = 1e4;

  // The approximate instructions are accurate enough for a 16-bit result. Their .ftz forms flush subnormals to zero,
  // which avoids rescaling instructions.
  __device__ static Real sigmoid(Real x) {
    if constexpr (kIs16Bit<T>) {
      constexpr float kLog2E = 1.4426950408889634f;
      float power;
      float reciprocal;
      asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -kLog2E));
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1 + power));
      return reciprocal;
    } else {
      return 1 / (1 + exp(-x));
    }
  }

  // cdf is the standard normal distribution function.
  __device__ static ActivationResult gelu(Real g) {
    constexpr Real kSqrtHalf = 0.7071067811865476;
    constexpr Real kDensityAtZero = 0.3989422804014327;  // 1 / sqrt(2 pi)
    const Real x = clip(g, kSaturationBound);
    const Real cdf = Real(0.5) * erfc(x * -kSqrtHalf);
    return apply_cdf(g, cdf, x * kDensityAtZero * exp(Real(-0.5) * x * x));
  }

  // cdf is (1 + tanh(z)) / 2 = sigmoid(2 z), with z = sqrt(2 / pi) * (g + 0.044715 g^3).
  __device__ static ActivationResult gelu_tanh(Real g) {
    constexpr Real kLinearCoefficient = 1.5957691216057308;  // 2 sqrt(2 / pi)
    constexpr Real kCubicCoefficient = 0.044715;
    const Real x = clip(g, kSaturationBound);
    const Real linear_term = kLinearCoefficient * x;
    const Real cubic_term = linear_term * kCubicCoefficient * x * x;
    const Real cdf = sigmoid(linear_term + cubic_term);
    return apply_cdf(g, cdf, (linear_term + 3 * cubic_term) * cdf * (1 - cdf));
  }

  // The derivative is 0 at g = 0, and NaN at g = NaN.
  __device__ static ActivationResult relu(Real g) {
    const Real value = max_nan(g, Real(0));
    return {value, g > 0 ? 1 : value};
  }

  __device__ static ActivationResult relu2(Real g) {
    const Real rectified = relu(g).value;
    return {rectified * rectified, 2 * rectified};
  }
};

}  // namespace jaxgemm::cuda
