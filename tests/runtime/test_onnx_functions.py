"""Each operation that a function may use, in each type, under ONNX Runtime and under JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from cases import network, tiered
from jax import lax
from onnx import TensorProto, helper

import partition as pt
from partition.dsl.arguments import ACTIVATIONS
from partition.to_onnx.builder import Builder
from partition.to_onnx.functions import NoOperatorError, of_rows

SIZES = np.r_[0, 10.0 ** np.arange(-36, 38.5, 0.5), np.arange(0.125, 20, 0.25), np.inf, np.nan]
FLOATS = np.r_[SIZES, -SIZES[1:], 1, -1, -1 + 2**-24, 20, -20, 80, -80].astype(np.float32)
FEW = [0, 1, -1, 2, 3, -7, 0.3, -2.5, 200, 1 + 2**-8, 1 + 3 * 2**-11, 65520, 3e9, -3e9, 1e-7]
PAIRS = np.stack(np.meshgrid(*[[*FEW, np.inf, -np.inf, np.nan]] * 2), -1).reshape(-1, 2)
TYPES = "float32", "int32", "bool", "float16", "bfloat16", "int8", "uint8", "int16", "uint16"

ROUNDED = "exp expm1 log log1p logistic erf erfc tanh atan atanh sin cos sqrt rsqrt".split()  # noqa: SIM905
UNARY = *ROUNDED, "abs", "neg", "sign", "ceil", "floor", "square", "bitwise_not", "stop_gradient"
BINARY = "add sub mul div pow max min eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor".split()  # noqa: SIM905
OPERATIONS = {
    **{name: getattr(lax, name) for name in UNARY},
    **{name: lambda v, name=name: getattr(lax, name)(v[0], v[1]) for name in BINARY},
    **{f"power {n}": partial(lax.integer_pow, y=n) for n in (-2, 0, 1, 5)},
    **{f"to {name}": lambda v, name=name: v.astype(name) for name in TYPES},
    "reduce_sum": lambda v: lax.reduce_sum(v, [0]),
    "pow by integers": lambda v: lax.pow(v, (v > 1).astype(int) + 2),
    "reduce_max": lambda v: lax.reduce_max(v, [0]),
    "reduce_min": lambda v: lax.reduce_min(v, [0]),
    "where": lambda v: jnp.where(v[0] > v[1], v, v[1]),
    "select_n": lambda v: lax.select_n((v[0] > 0).astype(int) + (v[1] > 0), v[0], v[1], v[0]),
    "clamp": lambda v: lax.clamp(v[0], v, jnp.ones((), v.dtype)),
    "dot": lambda v: lax.dot(v, jnp.array([[1, 0], [1, 1]], v.dtype)),
    "dot to float32": lambda v: lax.dot(v, v, preferred_element_type=np.float32),
    "moves": lambda v: lax.reshape(jnp.stack([v, jnp.broadcast_to(v[1], 2)]), (4,), (1, 0)),
    "empty": lambda v: jnp.concatenate([v[:0].reshape(0, 3).ravel(), *jnp.split(v, [0, 1])]),
}
EXACT = {"abs", "neg", "sign", "ceil", "floor", "stop_gradient", "max", "min", "eq", "ne", "lt"}
EXACT |= {"le", "gt", "ge", "reduce_max", "reduce_min", "where", "select_n", "clamp", "moves"}
EXACT |= {"empty", "dot to float32", *(f"to {name}" for name in TYPES)}


def in_onnx(function, rows):
    b = Builder(["x"])
    y = of_rows(b, function, ["x"], [rows.shape[1]])
    ends = ([helper.make_tensor_value_info(k, TensorProto.FLOAT, [None] * 3)] for k in ("x", y))
    graph = helper.make_graph(b.nodes, "f", *ends, initializer=[*b.constants.values()])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {"x": rows[None].astype(np.float32)})[0][0]


def check(function, rows, name, least=2e-38):
    """XLA takes what is below the `least` normal number for 0."""
    expected = jax.jit(jax.vmap(lambda v: function(v).astype(np.float32).ravel()))(rows)
    np.testing.assert_allclose(in_onnx(function, rows), expected, 3e-6, least, err_msg=name)


@pytest.mark.parametrize("name", ROUNDED)
def test_small_results_keep_their_digits(name):
    check(getattr(lax, name), FLOATS[:, None], name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_at_the_extremes(name):
    least = 1e-6 if name == "gelu" else 2e-38  # JAX's own formula, with 1 + tanh, keeps no more
    check(getattr(jax.nn, name), FLOATS[np.isfinite(FLOATS), None], name, least)


@pytest.mark.parametrize("dtype", tiered(TYPES, ["bool"]))
def test_each_operation_in_each_type_is_right_or_refused(dtype):
    checked = 0
    for name, operation in OPERATIONS.items():

        def function(v, operation=operation):
            return operation(v.astype(dtype))

        try:
            jax.jit(function).lower(PAIRS[0].astype(np.float32))
        except (TypeError, ValueError):  # JAX itself has no such operation
            continue
        if (name, dtype) == ("clamp", "bool"):  # nor has XLA
            continue
        if "float16" in dtype and name not in EXACT:
            with pytest.raises(NoOperatorError, match=f"in {dtype}, in place of float32"):
                in_onnx(function, PAIRS)
        else:
            check(function, PAIRS.astype(np.float32), name)
            checked += 1
    assert checked >= 25


def test_constants_may_use_any_operation():
    check(lambda v: v * jnp.sort(jax.random.normal(jax.random.key(0), (2,))), PAIRS, "")


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda v: v.astype(np.uint32), "'convert_element_type' with uint32"),
        (lambda v: abs(v * 1j), "with complex64"),
        (lambda v: v.astype(jnp.float8_e4m3fn), "with float8_e4m3fn"),
        (lambda v: jax.debug.print("{}", v) or v, "'debug_"),
    ],
)
def test_other_types_and_effects_are_refused(function, reason):
    with pytest.raises(NoOperatorError, match=reason):
        in_onnx(function, PAIRS)


def test_a_file_gives_the_networks_result(tmp_path):
    functions = {
        "log": lambda v: jnp.log(jax.nn.softplus(v)),
        "half": lambda v: v.astype(np.float16).astype(np.float32),
        "brain": lambda v: v.astype(jnp.bfloat16).astype(np.float32),
        "bits": lambda v: (v.astype(np.int32) & 6).astype(np.float32),
        "flags": lambda v: jnp.where(v > 0, v > 2, v < -9).astype(np.float32),
    }
    x, given = pt.Input((2, 2)), np.float32([[[-20, 0.1], [7.7, -3.3]]])
    model = pt.Model(x, {name: pt.Map(function)(x) for name, function in functions.items()})
    net = network(pt.plan(model, 1, 1), {})
    net.export(tmp_path / "a.onnx")
    found = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"x": given})
    expected = net.predict(given)
    np.testing.assert_allclose(found, [expected[name] for name in functions], 3e-6)
    assert found[0][0, 0, 0] == pytest.approx(-20)
