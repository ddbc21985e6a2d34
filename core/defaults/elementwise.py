"""scale_add, and the unary kinds that a backend leaves out."""

import math
from collections.abc import Callable

from xnpy.core.defaults.view import View
from xnpy.core.errors import UnsupportedError, needs
from xnpy.core.kinds import UnaryKind
from xnpy.core.storage import AnyBackend, Storage


def scale_add(backend: AnyBackend, dst: Storage, src: Storage, scale: float, add: float, count: int) -> None:
    View.dense(backend, dst, count).assign(View.dense(backend, src, count).widened() * scale + add)


def _neg(x: View) -> View:
    # 0 - x would give +0 for +0, and an unsigned type has no -1.
    return x * -1.0 if x.dtype.is_float else 0 - x


def _sign(x: View) -> View:
    one = x.full((), 1)
    return one.keep(x.compare("gt", 0), _neg(one).keep(x < 0, x))


def _round(x: View) -> View:
    # Past `whole` every float is an integer, so adding it rounds the fraction away, halves to even.
    whole, magnitude = 2.0 ** (x.dtype.precision - 1), x.unary("abs")
    return (magnitude + whole - whole).keep(magnitude < whole, magnitude) * x.unary("sign")


def _elu(x: View, alpha: float) -> View:
    # expm1(x) = 2t / (1 - t) with t = tanh(x / 2), and nothing cancels for x < 0.
    t = (x * 0.5).unary("tanh")
    return (t * 2.0 / (1.0 - t) * alpha).keep(x <= 0, x)


def _gelu_erf(x: View) -> View:
    # An erf that stops just short of -1 would leave a large negative x a large result.
    return x * (((x * math.sqrt(0.5)).unary("erf") + 1.0) * 0.5).keep(x >= -9.0, 0.0)


def _gelu_tanh(x: View) -> View:
    # (1 + tanh(u)) / 2 is written as the sigmoid of 2u, as tanh too may stop just short of -1.
    return x / ((x * (x * x * 0.044715 + 1.0) * -math.sqrt(8 / math.pi)).unary("exp") + 1.0)


_FORMULAS: dict[UnaryKind, Callable[[View], View]] = {
    "sqr": lambda x: x * x,
    "rsqrt": lambda x: 1.0 / x.unary("sqrt"),
    "abs": lambda x: _neg(x).keep(x < 0, x + 0),
    "neg": _neg,
    "recip": lambda x: 1.0 / x,
    "sign": _sign,
    "sigmoid": lambda x: 1.0 / (_neg(x).unary("exp") + 1.0),
    "relu": lambda x: x.binary("maximum", 0.0),
    "silu": lambda x: x / (_neg(x).unary("exp") + 1.0),
    "gelu_erf": _gelu_erf,
    "gelu_tanh": _gelu_tanh,
    "ceil": lambda x: _neg(_neg(x).unary("floor")),
    "round": _round,
}


def composed_unary(
    backend: AnyBackend, dst: Storage, src: Storage, kind: UnaryKind, count: int, parameter: float
) -> None:
    if kind not in _FORMULAS and kind != "elu":
        declared = ", ".join(sorted(backend.unary_kinds))
        raise UnsupportedError(
            needs("unary", f"kind on {backend.name}", f"one of {declared} or composed of them", kind)
        )
    x = View.dense(backend, src, count).widened()
    View.dense(backend, dst, count).assign(_elu(x, parameter) if kind == "elu" else _FORMULAS[kind](x))
