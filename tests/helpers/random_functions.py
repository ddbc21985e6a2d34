"""Seeded functions that mix views, writes, aliased arguments, rebinding, dtypes and special values.

Each line of a function is tried before it is kept, and must round nothing but in an explicit cast. So a compiled call
has to give exactly what the function gives. Lines that do round come last, and are compared within a tolerance.

python tests/helpers/random_functions.py BACKEND FIRST_SEED STOP_SEED prints each function that differs.
"""

import contextlib
import math
import random
import sys
import traceback
import types
import warnings

import fusing
import numpy as np

import xnpy
from xnpy import nn

FLOATS = ["float32", "float32", "float32", "bfloat16", "float16", "float64"]
DTYPES = [*FLOATS, "int32", "int8", "uint8", "int64", "bool"]
SHAPES = [(4, 6), (2, 3, 4), (6, 6), (1, 8), (24,), (3, 2, 18), (2, 4, 4, 6), (1, 2, 5, 4), (2, 4, 10)]
PARAMETERS = ("a", "b", "c")
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 2**-7, "bfloat16": 2**-4}


def host(x):
    return xnpy.astype(x, xnpy.float64).numpy() if x.dtype.is_float else x.numpy()


def is_tame(x):
    """Whether products of two such values, and short sums of those, are exact in float32."""
    values = host(x)
    finite = values[np.isfinite(values)]
    return not x.dtype.is_float or bool(np.all((np.abs(finite) <= 64) & (finite * 16 % 1 == 0)))


class Function(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.seed_used, self.shape, self.dtype = seed, self.choice(SHAPES), self.choice([*FLOATS, *DTYPES[:8]])
        self.has_specials, self.constants, self.lines = self.random() < 0.3, {}, []
        self.views = [self.argument(i) for i in range(len(PARAMETERS) + 1)]
        self.device = xnpy.backend("numpy")
        arguments = self.operands(self.device, 0)[1]
        self.scope = self.globals(self.device) | dict(zip((*PARAMETERS, "model"), arguments, strict=True))
        self.names = [*PARAMETERS, "model.state"]
        moves = [self.view] * 4 + [self.arithmetic] * 6 + [self.write] * 3 + [self.reduction, self.join] * 2
        moves += [
            self.cast,
            self.choose,
            self.rotate,
            self.rebind,
            self.product,
            *[self.image] * 2 * (len(self.shape) > 2),
        ]
        wanted = self.randint(3, 24)
        for _ in range(20 * wanted):
            if len(self.lines) < wanted:
                with contextlib.suppress(xnpy.XnpyError, IndexError, ValueError):
                    self.choice(moves)(self.pick())
        exact = [self.names[-1], *self.sample(self.names, self.randrange(3))]
        rounded = [each for _ in range(self.randrange(3)) if (each := self.rounding(self.pick()))]
        self.lines.append(f"return [{', '.join(exact)}], [{', '.join(rounded)}]")
        self.source = "\n    ".join([f"def function({', '.join(PARAMETERS)}, model):", *self.lines])

    def __str__(self):
        return f"seed {self.seed_used}, {self.dtype} {self.shape}, arguments {self.views}\n{self.source}"

    # The operands

    def argument(self, index):
        """Which memory it lies in, from which element on, and whether it is flipped."""
        return self.choice([index, index, index, 0]), self.choice([0, 0, 0, 1, self.shape[-1]]), self.random() < 0.1

    def values(self, device, shape, dtype, key):
        rng = np.random.default_rng([self.seed_used, *key])
        values = rng.integers(-3, 4, shape).astype(np.float64)
        if dtype in FLOATS and self.has_specials and key[0] < len(self.views):
            specials = rng.choice([math.nan, math.inf, -math.inf, -0.0], shape)
            values = np.where(rng.random(shape) < 0.08, specials, values)
        return xnpy.astype(xnpy.asarray(values, device=device), xnpy.DType[dtype])

    def operands(self, device, variant):
        """Fresh memory, and the arguments that lie in it. The last is an object, whose state is bound anew."""
        size = math.prod(self.shape)
        memory = [self.values(device, (2 * size,), self.dtype, (i, variant)) for i in range(len(self.views))]
        views = [(xnpy.reshape(memory[i][start : start + size], self.shape), flips) for i, start, flips in self.views]
        *tensors, state = (x[::-1] if flips else x for x, flips in views)
        return memory, [*tensors, types.SimpleNamespace(state=state)]

    def globals(self, device):
        return {"xnpy": xnpy, "nn": nn} | {name: self.values(device, *spec) for name, spec in self.constants.items()}

    # Writing lines

    def tensor(self, name):
        return eval(name, self.scope)

    def pick(self):
        return self.choice(self.names[-2:] if self.random() < 0.7 else self.names)

    def constant(self, shape, like):
        name = f"k{len(self.constants)}"
        self.constants[name] = shape, self.tensor(like).dtype.name, (9, len(self.constants))
        self.scope[name] = self.values(self.device, *self.constants[name])
        return name

    def partner(self, name):
        """An operand that broadcasts to this one."""
        x = self.tensor(name)
        if self.random() < 0.2:
            return self.choice(["2", "-1", "0", "1", "0.5", "3"])
        fits = []
        for other in self.names:
            y = self.tensor(other)
            if y.dtype is x.dtype and y.ndim <= x.ndim:
                fits += [other] * all(m in (1, n) for m, n in zip(y.shape[::-1], x.shape[::-1], strict=False))
            fits += [f"xnpy.reshape({other}, {x.shape})"] * (
                y.dtype is x.dtype and y.size == x.size and y.shape != x.shape
            )
        if self.random() < 0.75:
            return self.choice(fits[-3:] if self.random() < 0.5 else fits)
        return self.constant(tuple(self.choice([1, extent]) for extent in x.shape), name)

    def exact(self, expression, *, may_round=False):
        """The value, if it is tame and the same in float64. Else this raises, and the line is dropped."""
        result = eval(expression, self.scope)
        if not result.size or result.size > 2000 or not is_tame(result):
            raise ValueError(expression)
        if result.dtype.is_float and not may_round:
            used = {name: self.scope.get(name) for name in compile(expression, "", "eval").co_names}
            wide = {name: self.widened(value) for name, value in used.items()}
            if not np.array_equal(host(result), host(eval(expression, wide)), equal_nan=True):
                raise ValueError(expression)
        return result

    def widened(self, value):
        if isinstance(value, types.SimpleNamespace):
            return types.SimpleNamespace(state=self.widened(value.state))
        return xnpy.astype(value, xnpy.float64) if isinstance(value, xnpy.Tensor) and value.dtype.is_float else value

    def let(self, expression, name=None, *, may_round=False):
        name = name or f"t{len(self.lines)}"
        self.scope[name] = self.exact(expression, may_round=may_round)
        self.names = [*(each for each in self.names if each != name), name]
        self.lines.append(f"{name} = {expression}")
        return name

    def subscript(self, x):
        def entry(n):
            return self.choice([":", ":", ":", "::-1", "::2", "1:", ":-1", f":{n // 2}", f"{n // 2}:", "-1", "0:1"])

        return f"{x}[{', '.join(map(entry, self.tensor(x).shape)) or '...'}]"

    def axis(self, x):
        return self.choice([-1, self.randrange(self.tensor(x).ndim)])

    # The kinds of lines

    def view(self, x):
        shape = self.tensor(x).shape
        order = tuple(self.sample(range(len(shape)), len(shape)))
        views = [self.subscript(x), self.subscript(x), f"xnpy.permute_dims({x}, {order})", f"{x}.copy()"]
        views += [
            f"xnpy.reshape({x}, ({self.choice(['-1, 2', '2, -1', '3, -1', '-1,', '2, -1, 3', '-1, 4', '1, -1'])}))"
        ]
        self.let(self.choice([*views, f"xnpy.broadcast_to({x}, {(2, *shape)})", f"xnpy.contiguous({x})"]))

    def formula(self, x):
        y = self.partner(x)
        if self.random() < 0.3:
            functions = ["-{}", "xnpy.abs({})", "nn.relu({})", "{} ** 2", "{} ** 3", "xnpy.floor({})", "xnpy.sign({})"]
            return self.choice([*functions, "xnpy.clip({}, -2, 3)", "{} / 2", "xnpy.zeros_like({})"]).format(x)
        formulas = ["{} + {}", "{} - {}", "{} * {}", "{1} - {0}", "xnpy.maximum({}, {})", "xnpy.minimum({}, {})"]
        return self.choice(formulas).format(x, y)

    def arithmetic(self, x):
        self.let(self.formula(x))

    def rebind(self, x):
        self.let(self.formula(x), x if x.isidentifier() else None)

    def cast(self, x):
        self.let(f"xnpy.astype({x}, xnpy.{self.choice(DTYPES)})", may_round=True)

    def choose(self, x):
        condition = f"{x} {self.choice(['<', '>=', '==', '!='])} {self.partner(x)}"
        self.let(f"xnpy.where({condition}, {self.partner(x)}, {x})")

    def write(self, x):
        target = self.let(self.subscript(x)) if self.random() < 0.5 else x
        y, operator = self.partner(target), self.choice(["", "+", "-", "*"])
        self.exact(f"{target} {operator or '*'} {y}")
        exec(line := f"{target}[...] {operator}= {y}", self.scope)
        self.lines.append(line)

    def reduction(self, x):
        rank = self.tensor(x).ndim
        axes = self.choice([self.axis(x), self.axis(x), None, tuple(self.sample(range(rank), min(rank, 2)))])
        kind, keeps = self.choice(["sum", "max", "min", "mean"]), self.random() < 0.8
        total = self.let(f"xnpy.{kind}({x}, axis={axes}, keepdims={keeps})")
        total = self.let(self.formula(total)) if self.random() < 0.4 else total
        if self.random() < 0.7:
            self.let(f"{x} {self.choice('+-*')} {total}")

    def join(self, x):
        parts = [x, *(self.let(self.formula(x)) for _ in range(self.randint(1, 2)))]
        listed, padding = ", ".join(self.sample(parts, len(parts))), self.choice(["(1, 1)", "(2, 0)", "(0, 1, 1, 0)"])
        joins = [f"xnpy.{how}([{listed}], axis={self.axis(x)})" for how in ("concat", "concat", "stack")]
        self.let(self.choice([*joins, f"nn.pad({x}, {padding}, mode={self.choice(['constant', 'reflect'])!r})"]))

    def rotate(self, x):
        half = self.tensor(x).shape[-1] // 2
        if self.random() < 0.5:
            turned = self.let(f"xnpy.concat([-{x}[..., {half}:], {x}[..., :{half}]], axis=-1)")
        else:
            turned = self.let(f"xnpy.reshape(xnpy.stack([-{x}[..., 1::2], {x}[..., ::2]], axis=-1), {x}.shape)")
        self.let(f"{self.let(f'{x} * {self.partner(x)}')} + {self.let(f'{turned} * {self.partner(x)}')}")

    def finite(self, x):
        """Libraries differ in whether a NaN reaches the sums in which its weight is padding."""
        if not np.isfinite(host(self.tensor(x))).all():
            raise ValueError(x)
        return self.tensor(x).shape

    def product(self, x):
        *_, depth = self.finite(x)
        width = self.choice([depth, 2, 4])
        if self.random() < 0.3:
            self.let(f"{x} @ {x}.mT")
            return
        x = self.let(f"xnpy.reshape({x}, (-1, {depth}))[:1] * 1") if self.random() < 0.3 else x
        product = f"nn.linear({x}, {self.constant((width, depth), x)}"
        self.exact(f"{product})")
        self.let(f"{product}, {self.choice(['None', self.constant((width,), x)])})")

    def image(self, x):
        _, channels, *plane = self.finite(x)
        if len(plane) not in (1, 2):
            return
        if self.random() < 0.3:
            window = self.choice(
                ["2", "3, stride=2, padding=1", "(1, 2), stride=1", "3, stride=1, padding=1", f"{plane}"]
            )
            larger = f"nn.upsample_nearest({x}, {[n * self.randint(1, 2) for n in plane]})"
            self.let(self.choice([f"nn.max_pool2d({x}, {window})", f"nn.avg_pool2d({x}, {window})", larger]))
            return
        kind, size = self.choice(["conv", "conv", "conv_transpose"]), self.choice([1, 1, 3])
        weight = self.constant((channels, channels, *[size] * len(plane)), x)
        call = f"nn.{kind}{len(plane)}d({x}, xnpy.sign({weight}), padding={size // 2}, stride={self.choice([1, 1, 2])}"
        self.exact(f"{call})")
        self.let(f"{call}, bias={self.choice(['None', self.constant((channels,), x)])})")

    def rounding(self, x):
        """An expression whose result is rounded, or None if x does not suit the one that was chosen."""
        if not (shape := self.tensor(x).shape):
            return None
        gain, axis = self.constant(shape[-1:], x), self.axis(x)
        expressions = [
            f"nn.softmax({x}, axis={axis})",
            f"nn.log_softmax({x}, axis={axis})",
            f"nn.layer_norm({x}, {gain}, {gain})",
            f"nn.rms_norm({x}) * {gain}",
            f"nn.add_rms_norm({x}, {x}, {gain})[0]",
            f"nn.gated_activation({x}, {x}) * 2",
            f"nn.group_norm({x}, 2)",
            f"xnpy.std({x}, axis={axis})",
            f"{x} * xnpy.rsqrt(xnpy.mean({x} * {x}, axis={axis}, keepdims=True) + 1)",
            f"xnpy.tanh({x}) / ({gain} * {gain} + 1)",
        ]
        if len(shape) > 1 and np.isfinite(host(self.tensor(x))).all():
            signs, mask = f"xnpy.sign({x})", self.constant((*(self.choice([1, n]) for n in shape[:-1]), shape[-2]), x)
            scores = f"{signs} @ {signs}.mT * 0.25"
            masked = [scores, f"{scores} + {mask}", f"xnpy.where({mask} > 0, {scores}, float('-inf'))"]
            expressions += [f"nn.softmax({each}) @ {signs}" for each in masked]
        with contextlib.suppress(xnpy.XnpyError):
            eval(expression := self.choice(expressions), self.scope)
            return expression
        return None

    # Running it

    def on(self, device):
        exec(self.source, scope := self.globals(device))
        return scope["function"]

    def call(self, function, device, variant=0):
        """What a call on fresh memory returns, and leaves there. Only with variant 0 is each line known to be exact."""
        memory, arguments = self.operands(device, variant)
        exact, rounded = function(*arguments)
        return [*exact, *memory], rounded

    def check(self, device):
        compiled = xnpy.compile(plain := self.on(device))
        for variant in (1, 2):
            self.call(compiled, device, variant)
        same(self.call(compiled, device), self.call(plain, device), self)
        assert "1 replayed" in compiled.explain() or "it has no ops" in compiled.explain(), compiled.explain()


def same(actual, expected, function):
    for x, y in zip(actual[0], expected[0], strict=True):
        assert (x.dtype, x.layout) == (y.dtype, y.layout), function
        np.testing.assert_array_equal(host(x), host(y), err_msg=str(function))
    for x, y in zip(actual[1], expected[1], strict=True):
        tolerance = TOLERANCES[y.dtype.name]
        np.testing.assert_allclose(host(x), host(y), rtol=tolerance, atol=tolerance, err_msg=str(function))


def main(name, first, stop):
    device, faults = fusing.BACKENDS[name]() if name in fusing.BACKENDS else xnpy.backend(name), 0
    warnings.simplefilter("error")
    for seed in range(int(first), int(stop)):
        function = Function(seed)
        try:
            function.check(device)
        except Exception:
            print(function, traceback.format_exc(limit=-3), sep="\n", flush=True)
            faults += 1
    print(faults, "faults")
    return faults > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
