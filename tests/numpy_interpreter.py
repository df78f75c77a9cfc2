"""Evaluates a JAX function with NumPy. XLA takes far longer to compile a small oracle than NumPy takes to run it."""

import jax
import numpy as np
import scipy.special
from jax.extend.core import Literal

_CALL_PRIMITIVES = {"jit", "closed_call", "custom_jvp_call", "remat2", "checkpoint"}
_ELEMENTWISE_FUNCTIONS = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "and": np.bitwise_and,
    "cos": np.cos,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "logistic": scipy.special.expit,
    "lt": np.less,
    "max": np.maximum,
    "mul": np.multiply,
    "neg": np.negative,
    "sign": np.sign,
    "sin": np.sin,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
    # The caller casts each result to its output type.
    "convert_element_type": np.asarray,
    "copy": np.asarray,
    "stop_gradient": np.asarray,
}


def evaluate_with_numpy(function, *arguments):
    """Returns `function(*arguments)` as NumPy arrays. A primitive with no NumPy rule here runs on XLA."""
    jaxpr, output_types = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return jax.tree.unflatten(jax.tree.structure(output_types), _evaluate_jaxpr(jaxpr, jax.tree.leaves(arguments)))


def _evaluate_jaxpr(closed_jaxpr, arguments):
    jaxpr, constants = getattr(closed_jaxpr, "jaxpr", closed_jaxpr), getattr(closed_jaxpr, "consts", [])
    values = {}

    def read_value(variable):
        return np.asarray(variable.val, variable.aval.dtype) if isinstance(variable, Literal) else values[variable]

    def write_values(variables, arrays):
        for variable, array in zip(variables, arrays, strict=True):
            values[variable] = np.asarray(array).astype(variable.aval.dtype, copy=False)
            assert values[variable].shape == variable.aval.shape

    write_values([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments])
    for equation in jaxpr.eqns:
        result = _evaluate_equation(equation, *map(read_value, equation.invars))
        write_values(equation.outvars, result if equation.primitive.multiple_results else [result])
    return list(map(read_value, jaxpr.outvars))


def _evaluate_equation(equation, *operands):
    primitive_name, params = equation.primitive.name, equation.params
    if primitive_name in _CALL_PRIMITIVES:
        return _evaluate_jaxpr(params["call_jaxpr" if "call_jaxpr" in params else "jaxpr"], operands)
    if primitive_name in _ELEMENTWISE_FUNCTIONS:
        return _ELEMENTWISE_FUNCTIONS[primitive_name](*operands)
    x, shape = operands[0] if operands else None, equation.outvars[0].aval.shape
    match primitive_name:
        case "broadcast_in_dim":
            new_axes = tuple(axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"])
            return np.broadcast_to(np.expand_dims(x, new_axes), shape)
        case "concatenate":
            return np.concatenate(operands, params["dimension"])
        case "cumsum" if not params["reverse"]:
            return np.cumsum(x, params["axis"])
        case "div" if x.dtype.kind == "f":
            return x / operands[1]
        case "dot_general":
            return _compute_dot_general(*operands, params["dimension_numbers"], equation.outvars[0].aval.dtype)
        case "integer_pow":
            return x ** params["y"]
        case "iota":
            return np.indices(shape)[params["dimension"]]
        case "reduce_sum":
            return x.sum(tuple(params["axes"]))
        case "reshape" | "squeeze" if primitive_name == "squeeze" or params["dimensions"] is None:
            return x.reshape(shape)
        case "select_n":
            return np.choose(x.astype(int), operands[1:])
        case "slice":
            strides = params["strides"] or [1] * x.ndim
            return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
        case "split":
            return np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"])
        case "transpose":
            return x.transpose(params["permutation"])
    return equation.primitive.bind(*map(jax.device_put, operands), **params)


def _compute_dot_general(lhs, rhs, dimension_numbers, dtype):
    (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = dimension_numbers
    shared_axes = dict(zip((*rhs_contracted, *rhs_batch), (*lhs_contracted, *lhs_batch), strict=True))
    lhs_subscripts = list(range(lhs.ndim))
    rhs_subscripts = [shared_axes.get(axis, lhs.ndim + axis) for axis in range(rhs.ndim)]
    free_subscripts = [index for index in lhs_subscripts + rhs_subscripts if index not in shared_axes.values()]
    return np.einsum(
        lhs.astype(dtype), lhs_subscripts, rhs.astype(dtype), rhs_subscripts, [*lhs_batch, *free_subscripts]
    )
