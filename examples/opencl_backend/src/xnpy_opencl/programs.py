"""run_program: one kernel for each program. A work item walks a row, or without rows a stretch of the last axis."""

import functools
import math
import struct
from typing import Final

from typing_extensions import override

from xnpy.plugin import Backend, DType, Layout, Program, ProgramPlan, StepKind, accepts, coalesce
from xnpy_opencl.device import Device, Kernel, OpenClStorage

# Every value is a float, and a bool is 0 or 1.
_EXPRESSIONS: Final[dict[StepKind, str]] = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}", "where": "{0} != 0 ? {1} : {2}",
    "eq": "{0} == {1}", "ne": "{0} != {1}", "lt": "{0} < {1}", "le": "{0} <= {1}", "gt": "{0} > {1}",
    "ge": "{0} >= {1}", "maximum": "beats({1}, {0}, true) ? {1} : {0}", "minimum": "beats({1}, {0}, false) ? {1} : {0}",
    "neg": "-{0}", "abs": "fabs({0})", "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}", "relu": "{0} < 0 ? 0 : {0}",
    "sqr": "{0} * {0}", "sqrt": "sqrt({0})", "rsqrt": "1 / sqrt({0})", "recip": "1 / {0}", "pow": "pow({0}, {1})",
    "floor": "floor({0})", "ceil": "ceil({0})", "round": "rint({0})", "cos": "cos({0})", "sin": "sin({0})",
    "exp": "exp({0})", "log": "log({0})", "erf": "erf({0})", "tanh": "fabs({0}) > 20 ? sign({0}) : tanh({0})",
    "sigmoid": "1 / (1 + exp(-{0}))", "silu": "{0} / (1 + exp(-{0}))", "elu": "{0} > 0 ? {0} : {1} * expm1({0})",
    "gelu_erf": "{0} * ({0} < -9 ? 0 : (1 + erf({0} * M_SQRT1_2_F)) / 2)",
    "gelu_tanh": "{0} / (1 + exp({0} * ({0} * {0} * 0.044715f + 1) * -1.5957691216f))",
}  # fmt: skip
_REDUCTIONS: Final[dict[StepKind, tuple[str, StepKind]]] = {
    "sum": ("0", "add"), "max": ("-INFINITY", "maximum"), "min": ("INFINITY", "minimum"),
}  # fmt: skip
_TYPES: Final = {DType.float32: "float", DType.bool: "uchar"}
_AXES: Final = 4
_STRETCH: Final = 128
"""The elements of one work item in a program without rows: enough to pay for the divisions that find the first."""

_KERNEL: Final = """
#pragma OPENCL FP_CONTRACT OFF
typedef struct {{ long stretch, shape[4], layouts[{buffers}][5]; float scalars[{scalars}]; }} Plan;
#define FIRST(l) (l[4] + line / plan.shape[2] / plan.shape[1] * l[0] + line / plan.shape[2] % plan.shape[1] * l[1] \\
                  + line % plan.shape[2] * l[2] + skipped * l[3])
kernel void xn_run_program(long count, Plan plan, {parameters}) {{
    long item = get_global_id(0), stretches = (plan.shape[3] - 1) / plan.stretch + 1;
    if (item >= count) return;
    long line = item / stretches, skipped = item % stretches * plan.stretch;
    long length = min(plan.stretch, plan.shape[3] - skipped), depth = 0;
    float pending[64];
    {prologue}
    for (long j = 0; j < length; j++) {{ {steps} }}
}}"""
# Pairwise, as in reductions.cl. Each such loop works the earlier steps out again, and the compiler drops unused ones.
_REDUCTION: Final = """
    for (long run = 0; run * 16 < length; run++) {{
        float total = {start};
        for (long j = run * 16; j < min(length, run * 16 + 16); j++) {{ {steps} float x = {term}; total = {join}; }}
        for (long carry = run; carry & 1; carry >>= 1) {{ float x = pending[--depth]; total = {join}; }}
        pending[depth++] = total;
    }}
    float {name} = {start};
    while (depth) {{ float total = {name}, x = pending[--depth]; {name} = {join}; }}"""


def _source(program: Program) -> str:
    dtypes, writes = program.destinations + program.sources, len(program.destinations)
    prologue = [f"b{i} += b{i}_start + FIRST(plan.layouts[{i}]);" for i in range(len(dtypes))]
    elements = [f"b{i}[j * plan.layouts[{i}][3]]" for i in range(len(dtypes))]
    given = {"load": iter(elements[writes:]), "scalar": (f"plan.scalars[{i}]" for i in range(len(program.scalars)))}
    steps, stores = "", list[str]()
    for position, (kind, dtype, operands) in enumerate(program.steps):
        name, values = f"v{position}", [f"v{i}" for i in operands]
        converted = "{0} != 0" if dtype is DType.bool else "{0}"
        if kind in given:
            steps += f"float {name} = {next(given[kind])};\n"
        elif kind in _REDUCTIONS:
            start, join = _REDUCTIONS[kind][0], _EXPRESSIONS[_REDUCTIONS[kind][1]].format("total", "x")
            prologue.append(_REDUCTION.format(name=name, start=start, steps=steps, term=values[0], join=join))
        elif kind == "store":
            # A destination with one element for each row has a stride of 0 here, and gets the row's first value.
            i = len(stores)
            stores.append(f"if (j == 0 || plan.layouts[{i}][3]) {elements[i]} = {converted.format(*values)};\n")
        else:
            steps += f"float {name} = {(converted if kind == 'cast' else _EXPRESSIONS[kind]).format(*values)};\n"
    parameters = ", ".join(f"STORAGE({_TYPES[dtype]}, b{i})" for i, dtype in enumerate(dtypes))
    sizes = {"buffers": len(dtypes), "scalars": len(program.scalars) or 1}
    # The stores come last, as a destination may also be a source.
    return _KERNEL.format(parameters=parameters, prologue="\n".join(prologue), steps=steps + "".join(stores), **sizes)


@functools.lru_cache(maxsize=256)
def _kernel(device: Device, program: Program) -> Kernel:
    return device.generated("run_program", _source(program), DType.float32)


@functools.lru_cache(maxsize=4096)
def _launch(plan: ProgramPlan) -> tuple[int, bytes] | None:
    """The number of work items and the kernel's `Plan`, or None for a call that the kernel cannot do."""
    layouts, cut = [each.broadcast_to(plan.shape) for each in plan.layouts], len(plan.shape) - plan.row_axes
    parts = [slice(cut), slice(cut, None)] if plan.row_axes else [slice(None)]
    merged = [coalesce(*(Layout(x.shape[part], x.strides[part]) for x in layouts)) for part in parts]
    shape = [extent for part in merged for extent in part[0].shape]
    if not plan.program.dtypes <= _TYPES.keys() or len(shape) > _AXES or (plan.row_axes and merged[1][0].shape[1:]):
        return None
    stretch, padding = shape[-1] if plan.row_axes else _STRETCH, _AXES - len(shape)
    fields = [stretch, *[1] * padding, *shape]
    for layout, *own in zip(layouts, *merged, strict=True):
        fields += [*[0] * padding, *(stride for part in own for stride in part.strides), layout.offset]
    packed = struct.pack(f"{len(fields)}q{len(plan.scalars) or 1}f0q", *fields, *plan.scalars or [0])
    # OpenCL promises room for 1,024 bytes of arguments.
    fits = 8 + len(packed) + 16 * len(layouts) <= 1024
    return (math.prod(shape[:-1]) * -(-shape[-1] // stretch), packed) if fits else None


class ProgramOp(Backend[OpenClStorage]):
    """Takes programs of float32 and bool on up to four axes, of which a row must be one."""

    step_kinds = frozenset[StepKind]({"load", "scalar", "store", "cast", *_EXPRESSIONS, *_REDUCTIONS})
    _device: Device

    @override
    @accepts(when=lambda plan: _launch(plan) is not None)
    def run_program(self, /, *buffers: OpenClStorage, plan: ProgramPlan) -> None:
        if launch := _launch(plan):
            self._device.enqueue("run_program", _kernel(self._device, plan.program), *launch, *buffers)
