"""What fusion works on: each node as a kernel, and each kernel as a node again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

from xnpy.core.definition import method_of
from xnpy.core.footprints import Footprint, footprint_of
from xnpy.core.graph.fusion.formula import Formula
from xnpy.core.graph.fusion.lowering import lower, lower_product
from xnpy.core.graph.fusion.translating import END_OF_PRODUCT, TRANSLATORS, formula_of
from xnpy.core.graph.graph import Buffer, Node, Value
from xnpy.core.plans import Conv, ConvTranspose, Gemm
from xnpy.core.programs.plans import FusedProduct, ProductBuffers, ProgramPlan
from xnpy.core.storage import AnyBackend

Access: TypeAlias = tuple[Buffer, Footprint]

_PRODUCTS: Final = ("gemm", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "fused_product")


def access_of(value: Value) -> Access:
    return value.buffer, footprint_of(value.layout, value.offset)


class Product(NamedTuple):
    """A product or a 2-D convolution, and the program that makes its lhs if that has joined it."""

    plan: Gemm | Conv | ConvTranspose
    lhs: Value
    rhs: Value
    before: Kernel | None = None

    @property
    def reads(self) -> list[Access]:
        return [*(self.before.reads if self.before else [access_of(self.lhs)]), access_of(self.rhs)]


class Kernel:
    """A formula on buffers, perhaps after a product; or else a node that fusion can only leave as it is."""

    __slots__ = ("buffers", "formula", "node", "parts", "product", "reads", "writes")

    def __init__(
        self,
        parts: tuple[Node, ...],
        formula: Formula | None,
        buffers: tuple[Buffer, ...] = (),
        product: Product | None = None,
        *,
        node: Node | None = None,
    ) -> None:
        """`parts` are the nodes that it stands for, and `node` is one that does all its work, if there is one."""
        self.parts, self.formula, self.buffers, self.product, self.node = parts, formula, buffers, product, node
        self.writes: list[Access]
        self.reads: list[Access]
        if formula:
            self.writes = [(buffers[step.slot], step.footprint) for step in formula.stores]
            self.reads = [(buffers[step.slot], step.footprint) for step in formula.loads]
        elif node:
            # Such a node may read what it writes, or leave some of it as it was.
            self.reads = [access_of(value) for value in node.values if value.layout.size]
            self.writes = [access_of(value) for value in node.writes if value.layout.size]
        if product:
            self.reads += product.reads
            self.writes += product.before.writes if product.before else []

    @property
    def program(self) -> Formula | None:
        """The formula, if it is all that the kernel does."""
        return None if self.product else self.formula


def _formula_on(
    op: str, values: Sequence[Value], keywords: Mapping[str, Any]
) -> tuple[Formula | None, tuple[Buffer, ...]]:
    slots: dict[Buffer, int] = {}
    operands = [(slots.setdefault(x.buffer, len(slots)), x.buffer.dtype, x.layout, x.offset) for x in values]
    return formula_of(op, tuple(operands), keywords), tuple(slots)


def _product_kernel(node: Node) -> Kernel | None:
    """A product's node as a kernel. Its formula starts by loading the sums, from a buffer that never gets memory."""
    plan = node.keywords["plan"]
    if isinstance(plan, FusedProduct):
        _, lhs, rhs, destinations, sources = plan.split(node.values)
        sums = Value(Buffer(plan.dtype, 0, node.line), plan.product.dst)
        formula, buffers = _formula_on("run_program", [*destinations, sums, *sources], {"plan": plan.after})
        if plan.before or not formula or not formula.loads or buffers[formula.loads[0].slot] is not sums.buffer:
            return None
        plan = plan.product
    else:
        dst, lhs, rhs, *bias = node.values
        sums = Value(Buffer(dst.buffer.dtype, 0, node.line), plan.dst)
        formula, buffers = _formula_on(END_OF_PRODUCT, [dst, sums, *bias], {})
    if not isinstance(plan, Gemm):
        plan = plan.as_2d()
        lhs, rhs = lhs._replace(layout=plan.src), rhs._replace(layout=plan.weight)
    return Kernel((node,), formula, buffers, Product(plan, lhs, rhs), node=node) if formula else None


def kernel_of(node: Node) -> Kernel:
    op = node.method.op.name
    if op in TRANSLATORS:
        return Kernel((node,), *_formula_on(op, node.values, node.keywords), node=node)
    return (op in _PRODUCTS and _product_kernel(node)) or Kernel((node,), None, node=node)


class PlannedCall(NamedTuple):
    op: str
    plan: ProgramPlan | FusedProduct
    operands: Sequence[Buffer | Value]


def call_of(kernel: Kernel) -> PlannedCall | None:
    """The call that runs a kernel's formula, or None if no plan can express it."""
    if not (formula := kernel.formula):
        return None
    if not (product := kernel.product):
        plan, slots = lower(formula)
        return PlannedCall("run_program", plan, [kernel.buffers[slot] for slot in slots])
    before, early = None, tuple[Buffer, ...]()
    if product.before and product.before.formula:
        buffers = product.before.buffers
        before, slots = lower(product.before.formula, buffers.index(product.lhs.buffer))
        early = tuple([buffers[slot] for slot in slots])
    if not (lowered := lower_product(product.plan, formula, before)):
        return None
    fused, late = lowered[0], tuple([kernel.buffers[slot] for slot in lowered[1]])
    writes = fused.after.writes
    operands: ProductBuffers[Buffer | Value]
    operands = ProductBuffers(early, product.lhs, product.rhs, late[:writes], late[writes + 1 :])
    return PlannedCall("fused_product", fused, fused._join(operands))


def _part_name(node: Node) -> str:
    return f"part of {node.within}" if node.within else node.name


def parts_of(nodes: Sequence[Node]) -> tuple[tuple[str, str], ...]:
    """The op and line of each part of a fused node. One default's calls count as one part, as the user made one."""
    distinct = {(node.within, node.line) if node.within else node: node for node in nodes}.values()
    return tuple([part for node in distinct for part in node.parts or [(_part_name(node), node.line)]])


def node_of(kernel: Kernel, backend: AnyBackend) -> Node:
    """The node that does a kernel's work. The backend must take the kernel."""
    if kernel.node:
        return kernel.node
    call = call_of(kernel)
    assert call
    op, plan, operands = call
    values = [
        Value(each, layout) if isinstance(each, Buffer) else Value(each.buffer, layout, each.offset)
        for each, layout in zip(operands, plan.layouts, strict=True)
    ]
    return Node(
        method_of(type(backend), op), tuple(values), {"plan": plan}, kernel.parts[-1].line, parts_of(kernel.parts)
    )
