"""Oracles for the ops, as NumPy loops in f64. They share no code with the library."""

import numpy as np
import scipy.special


def to_f64(x):
    return np.asarray(x).astype(np.float64, copy=False)


def iterate_group_rows(sizes, row_count, group_count, offset=0):
    """Yields the index of each local group with its slice of rows."""
    row_start = 0
    for group_index, group_size in enumerate(np.asarray(sizes).tolist()):
        row_end = min(row_start + max(group_size, 0), row_count)
        if 0 <= group_index - offset < group_count:
            yield group_index - offset, slice(row_start, row_end)
        row_start = row_end


def compute_grouped_gemm(x, w, sizes, bias=None, offset=0):
    x, w = to_f64(x), to_f64(w)
    y = np.zeros((len(x), w.shape[2]))
    for g, rows in iterate_group_rows(sizes, len(x), len(w), offset):
        y[rows] = x[rows] @ w[g] + (0 if bias is None else to_f64(bias)[g])
    return y


def compute_wgrad(x, y, sizes, group_count, offset=0):
    x, y = to_f64(x), to_f64(y)
    w = np.zeros((group_count, x.shape[1], y.shape[1]))
    for g, rows in iterate_group_rows(sizes, len(x), group_count, offset):
        w[g] = x[rows].T @ y[rows]
    return w


def compute_grouped_gradients(x, w, sizes, dy, offset=0):
    """Returns the gradients of x, w and the bias."""
    dy = to_f64(dy)
    return (
        compute_grouped_gemm(dy, np.asarray(w).swapaxes(1, 2), sizes, offset=offset),
        compute_wgrad(x, dy, sizes, len(w), offset),
        compute_wgrad(np.ones((len(x), 1)), dy, sizes, len(w), offset)[:, 0],
    )


def _compute_activation(gate, g):
    """Returns the activation of `g` and its derivative."""
    if gate.activation == "silu":
        sigmoid = scipy.special.expit(gate.alpha * g)
        return g * sigmoid, sigmoid + gate.alpha * g * sigmoid * (1 - sigmoid)
    if gate.activation == "gelu":
        cdf = scipy.special.ndtr(g)
        return g * cdf, cdf + g * np.exp(-g * g / 2) / np.sqrt(2 * np.pi)
    if gate.activation == "relu":
        return np.maximum(g, 0), np.heaviside(g, 0)
    if gate.activation == "relu2":
        return np.maximum(g, 0) ** 2, 2 * np.maximum(g, 0)
    tanh_scale = np.sqrt(2 / np.pi)
    tanh = np.tanh(tanh_scale * (g + 0.044715 * g**3))
    return g * (1 + tanh) / 2, (1 + tanh) / 2 + g * (1 - tanh * tanh) * tanh_scale * (1 + 3 * 0.044715 * g * g) / 2


def compute_gate(gate, g, u):
    """Returns the gated activation and its derivatives with respect to `g` and `u`."""
    g, u, limit = to_f64(g), to_f64(u), np.inf if gate.limit is None else gate.limit
    if gate.limit_after_activation:
        value, derivative = _compute_activation(gate, g)
        is_clamped = value > limit
        value = np.minimum(value, limit)
    else:
        value, derivative = _compute_activation(gate, np.minimum(g, limit))
        is_clamped = g > limit
    up = np.clip(u, -limit, limit) + gate.up_offset if gate.gated else 1
    return value * up, np.where(is_clamped, 0, derivative * up), np.where(abs(u) > limit, 0, value)


def split_gate_up(gate, x):
    """Returns views of the gate and up values in `x`. An ungated `gate` gets a new array of zeros as its up values."""
    if not gate.gated:
        return x, np.zeros(x.shape)
    width = x.shape[-1] // 2
    return (x[..., 0::2], x[..., 1::2]) if gate.interleaved else (x[..., :width], x[..., width:])


def compute_moe(
    gate,
    expert_ids,
    dy,
    x,
    w_gate_up,
    w_down,
    weights,
    gate_up_bias,
    down_bias,
    offset=0,
    is_pair=False,
    scales_f16=False,
):
    """Returns y and the gradients of x, w_gate_up, w_down, weights and both biases. x is [token_count, D].

    Intermediate values are rounded to x.dtype, as in moe_mlp, but those that a routing weight scales are never rounded
    to f16. With `is_pair`, the gate and up weights each contribute a term of dx. With `scales_f16`, the operands of the
    backward GEMMs have f16's 11-bit significand and an unbounded exponent, as on a GPU.
    """
    dtype = x.dtype

    def round_to_dtype(values):
        # 16-bit values are computed in f32, which can round a near tie to an exact tie.
        intermediate = values.astype(np.float32) if dtype.itemsize == 2 else values
        return to_f64(intermediate.astype(dtype))

    def round_unless_f16(values):
        return values if dtype == np.float16 else round_to_dtype(values)

    def round_gemm_operand(values):
        if not scales_f16:
            return round_unless_f16(values)
        mantissas, exponents = np.frexp(values)
        return np.ldexp(round_to_dtype(mantissas), exponents)

    operands = x, w_gate_up, w_down, weights, gate_up_bias, down_bias = [
        to_f64(array) for array in (x, w_gate_up, w_down, weights, gate_up_bias, down_bias)
    ]
    gradients = dx, dw_gate_up, dw_down, dweights, dgate_up_bias, ddown_bias = [
        np.zeros_like(array) for array in operands
    ]
    y, dy = np.zeros_like(x), to_f64(dy)
    expert_ids = np.asarray(expert_ids, np.int64)
    dx_terms = np.zeros((1 + is_pair, *x.shape))
    for expert in range(len(w_down)):
        token_indices, top_k_indices = np.nonzero((expert_ids >= 0) & (expert_ids == expert + offset))
        if not token_indices.size:
            continue
        routing_weight = weights[token_indices, top_k_indices, None]
        z = round_to_dtype(x[token_indices] @ w_gate_up[expert] + gate_up_bias[expert])
        h, dh_dg, dh_du = compute_gate(gate, *split_gate_up(gate, z))
        h = round_to_dtype(h)
        np.add.at(y, token_indices, routing_weight * round_unless_f16(h @ w_down[expert] + down_bias[expert]))

        unweighted_dh = round_unless_f16(dy[token_indices] @ w_down[expert].T)
        dweights[token_indices, top_k_indices] = np.sum(h * unweighted_dh, 1) + dy[token_indices] @ down_bias[expert]
        dw_down[expert] = round_gemm_operand(routing_weight * h).T @ dy[token_indices]
        ddown_bias[expert] = np.sum(routing_weight * dy[token_indices], 0)
        dh, dz = routing_weight * unweighted_dh, np.zeros_like(z)
        dg, du = split_gate_up(gate, dz)
        dg[:], du[:] = round_gemm_operand(dh * dh_dg), round_gemm_operand(dh * dh_du)
        dw_gate_up[expert] = x[token_indices].T @ dz
        dgate_up_bias[expert] = dz.sum(0)
        split_operands = (np.split(array, len(dx_terms), 1) for array in (dz, w_gate_up[expert]))
        for dx_term, dz_part, w_part in zip(dx_terms, *split_operands, strict=True):
            np.add.at(dx_term, token_indices, round_unless_f16(dz_part @ w_part.T))
    dx[:] = sum(round_unless_f16(dx_terms)) if is_pair else dx_terms[0]
    return y, gradients
