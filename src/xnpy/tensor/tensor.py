"""The tensor class."""

from __future__ import annotations

from collections.abc import Iterator
from types import EllipsisType
from typing import Any, Generic, Self, SupportsIndex, TypeAlias, final

from xnpy.core import registry
from xnpy.core.backend import Backend
from xnpy.core.dtypes import Array, DType
from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.layout import Layout, Shape, dense
from xnpy.core.storage import S, Storage, U, same_device

Subscript: TypeAlias = SupportsIndex | slice | EllipsisType | None


@final
class Tensor(Generic[S]):
    """A storage seen through a layout. Views share the storage, and no dtype is ever promoted."""

    __slots__ = ("__weakref__", "layout", "storage")

    # So that NumPy leaves `np.float32(2) * x` to us.
    __array_ufunc__ = None

    storage: S
    layout: Layout

    def __init__(self, storage: S, layout: Layout) -> None:
        if not isinstance(storage, Storage) or not isinstance(layout, Layout):
            got = f"{type(storage).__name__} and {type(layout).__name__}"
            raise DTypeError(needs("Tensor", "the arguments", "a Storage and a Layout (xnpy.asarray takes data)", got))
        if layout.start < 0 or layout.stop > storage.length:
            raise ArgumentError(needs("Tensor", "layout", f"within the storage's {storage.length} elements", layout))
        self.storage, self.layout = storage, layout

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def device(self) -> Backend[S]:
        return self.storage.owner

    @property
    def mT(self) -> Tensor[S]:
        """A view with the last two axes exchanged."""
        return manipulation.matrix_transpose(self)

    @property
    def T(self) -> Tensor[S]:
        """The transpose of a matrix, as a view."""
        if self.ndim != 2:
            raise ArgumentError(
                needs("T", "x", "a matrix (mT and permute_dims take other ranks)", f"shape {self.shape}")
            )
        return self.mT

    def copy(self) -> Tensor[S]:
        """A dense copy on the same device."""
        result = allocate(self.storage.owner, self.storage.dtype, dense(self.layout.shape))
        write(result, self)
        return result

    def numpy(self) -> Array:
        """A copy on the host, once the device has finished. bfloat16 comes back as ml_dtypes'."""
        backend, storage = self.storage.owner, flat(self)
        if storage.length != self.layout.size:
            storage = backend.slice(storage, offset=0, count=self.layout.size)
        return backend.to_numpy(storage).reshape(self.layout.shape)

    def tolist(self) -> Any:
        """Nested lists of Python numbers."""
        return self.numpy().tolist()

    def item(self) -> Any:
        """The one element as a Python number."""
        if self.layout.size != 1:
            raise ArgumentError(
                needs("item", "x", "of one element (any and all reduce a condition)", f"shape {self.shape}")
            )
        return self.numpy().item()

    def to_device(self, device: Backend[U] | str, /) -> Tensor[U]:
        """The tensor on `device`: a view if it is there already, else a copy."""
        backend = registry.backend(device)
        if same_device(backend, self.storage.owner):
            return wrap(backend.slice(self.storage, offset=0, count=self.storage.length), self.layout)
        return wrap(backend.from_numpy(self.numpy()), dense(self.layout.shape))

    def __repr__(self) -> str:
        return printing.describe(self)

    def __copy__(self) -> Tensor[S]:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Tensor[S]:
        return self.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return exchange.to_array(self, dtype, copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return exchange.cuda_array_interface(self)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return exchange.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return exchange.dlpack_device(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return pickling.reduce(self, int(protocol))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __len__(self) -> int:
        if not self.layout.shape:
            raise DTypeError(needs("len", "x", "of rank 1 or more", "rank 0"))
        return self.layout.shape[0]

    def __iter__(self) -> Iterator[Tensor[S]]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Subscript | tuple[Subscript, ...]) -> Tensor[S]:
        return wrap(self.storage, subscripts.select(self.layout, key))

    def __setitem__(self, key: Subscript | tuple[Subscript, ...], value: Tensor[S] | float) -> None:
        elementwise.assign(self[key], value)

    def __matmul__(self, other: Tensor[S]) -> Tensor[S]:
        return gemm.matmul(self, other)

    def __imatmul__(self, other: Tensor[S]) -> Self:
        product = self @ other
        if product.shape != self.shape:
            raise ArgumentError(needs("matmul", "the product for @=", f"of shape {self.shape}", product.shape))
        write(self, product)
        return self

    def __neg__(self) -> Tensor[S]:
        return elementwise.negative(self)

    def __pos__(self) -> Tensor[S]:
        return elementwise.positive(self)

    def __abs__(self) -> Tensor[S]:
        return elementwise.abs(self)

    def __invert__(self) -> Tensor[S]:
        return elementwise.logical_not(self)

    def __add__(self, other: Tensor[S] | float) -> Tensor[S]:
        return elementwise.combine("add", "add", self, other)

    def __radd__(self, other: float) -> Tensor[S]:
        return elementwise.combine("add", "add", other, self)

    def __iadd__(self, other: Tensor[S] | float) -> Self:
        return elementwise.update("add", "add", self, other)

    def __sub__(self, other: Tensor[S] | float) -> Tensor[S]:
        return elementwise.combine("subtract", "sub", self, other)

    def __rsub__(self, other: float) -> Tensor[S]:
        return elementwise.combine("subtract", "sub", other, self)

    def __isub__(self, other: Tensor[S] | float) -> Self:
        return elementwise.update("subtract", "sub", self, other)

    def __mul__(self, other: Tensor[S] | float) -> Tensor[S]:
        return elementwise.combine("multiply", "mul", self, other)

    def __rmul__(self, other: float) -> Tensor[S]:
        return elementwise.combine("multiply", "mul", other, self)

    def __imul__(self, other: Tensor[S] | float) -> Self:
        return elementwise.update("multiply", "mul", self, other)

    def __truediv__(self, other: Tensor[S] | float) -> Tensor[S]:
        return elementwise.combine("divide", "div", self, other)

    def __rtruediv__(self, other: float) -> Tensor[S]:
        return elementwise.combine("divide", "div", other, self)

    def __itruediv__(self, other: Tensor[S] | float) -> Self:
        return elementwise.update("divide", "div", self, other)

    def __floordiv__(self, other: Tensor[S] | int) -> Tensor[S]:
        return elementwise.floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> Tensor[S]:
        return elementwise.floor_divide(other, self)

    def __ifloordiv__(self, other: Tensor[S] | int) -> Self:
        return elementwise.assign(self, elementwise.floor_divide(self, other))

    def __mod__(self, other: Tensor[S] | int) -> Tensor[S]:
        return elementwise.remainder(self, other)

    def __rmod__(self, other: int) -> Tensor[S]:
        return elementwise.remainder(other, self)

    def __imod__(self, other: Tensor[S] | int) -> Self:
        return elementwise.assign(self, elementwise.remainder(self, other))

    def __and__(self, other: Tensor[S] | bool) -> Tensor[S]:
        return elementwise.logical_and(self, other)

    def __rand__(self, other: bool) -> Tensor[S]:
        return elementwise.logical_and(other, self)

    def __iand__(self, other: Tensor[S] | bool) -> Self:
        return elementwise.assign(self, elementwise.logical_and(self, other))

    def __or__(self, other: Tensor[S] | bool) -> Tensor[S]:
        return elementwise.logical_or(self, other)

    def __ror__(self, other: bool) -> Tensor[S]:
        return elementwise.logical_or(other, self)

    def __ior__(self, other: Tensor[S] | bool) -> Self:
        return elementwise.assign(self, elementwise.logical_or(self, other))

    def __xor__(self, other: Tensor[S] | bool) -> Tensor[S]:
        return elementwise.logical_xor(self, other)

    def __rxor__(self, other: bool) -> Tensor[S]:
        return elementwise.logical_xor(other, self)

    def __ixor__(self, other: Tensor[S] | bool) -> Self:
        return elementwise.assign(self, elementwise.logical_xor(self, other))

    def __pow__(self, exponent: float) -> Tensor[S]:
        return elementwise.pow(self, exponent)

    def __ipow__(self, exponent: float) -> Self:
        return elementwise.assign(self, self**exponent)

    def __lt__(self, other: Tensor[S] | float) -> Tensor[S]:
        return elementwise.less(self, other)

    def __le__(self, other: Tensor[S] | float) -> Tensor[S]:
        return elementwise.less_equal(self, other)

    def __gt__(self, other: Tensor[S] | float) -> Tensor[S]:
        return elementwise.greater(self, other)

    def __ge__(self, other: Tensor[S] | float) -> Tensor[S]:
        return elementwise.greater_equal(self, other)

    def __eq__(self, other: Tensor[S] | float) -> Tensor[S]:  # type: ignore[override]
        return elementwise.equal(self, other) if elementwise.is_numeric(other) else NotImplemented

    def __ne__(self, other: Tensor[S] | float) -> Tensor[S]:  # type: ignore[override]
        return elementwise.not_equal(self, other) if elementwise.is_numeric(other) else NotImplemented


_new = object.__new__


def wrap(storage: S, layout: Layout) -> Tensor[S]:
    """`Tensor(storage, layout)` for a layout that is known to fit."""
    tensor: Tensor[S] = _new(Tensor)
    tensor.storage, tensor.layout = storage, layout
    return tensor


def allocate(backend: Backend[S], dtype: DType, layout: Layout) -> Tensor[S]:
    """An uninitialised tensor with a dense layout."""
    return wrap(backend.alloc_uninit(dtype, count=layout.size), layout)


def flat(x: Tensor[S]) -> S:
    """A storage that starts with x's elements in row-major order, as dense ops need.

    It is a copy only if it must be.
    """
    layout = x.layout
    if not layout.is_contiguous:
        return x.copy().storage
    return x.storage.owner.slice(x.storage, offset=layout.start, count=layout.size) if layout.start else x.storage


def write(dst: Tensor[S], src: Tensor[S]) -> None:
    """Copy between tensors of one shape that lie apart."""
    dst.storage.owner.copy_strided(dst.storage, src.storage, dst_layout=dst.layout, src_layout=src.layout)


from xnpy.tensor import elementwise, exchange, gemm, manipulation, pickling, printing, subscripts  # noqa: E402
