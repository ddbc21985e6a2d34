"""The tensor class, on which every array function builds.

A method that needs an array function is only declared here. `methods.py` binds it, so that imports point one way.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, Self, SupportsIndex, TypeAlias, final

from xnpy.core import registry
from xnpy.core.backend import Backend
from xnpy.core.dtypes import INTEGERS, Array, DType
from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.layout import Layout, Shape, dense
from xnpy.core.storage import S, Storage, U, same_device


class Index(SupportsIndex, Hashable, Protocol):
    """An integer of any library, in a key.

    It must have a hash, which a tensor lacks. Else a type checker would let a tensor of another device pass for one.
    """


Subscript: TypeAlias = "Index | slice | EllipsisType | Tensor[S] | Sequence[int] | list[Any] | Array | None"
Ints: TypeAlias = int | Sequence[int]


@final
class Tensor(Generic[S]):
    """An array on a device: a `storage` seen through a `layout`. Views share the storage.

    `asarray`, `zeros` and the other functions of `xnpy` make tensors. Operators and indexing work as in NumPy: operands
    broadcast, and a Python scalar takes the tensor's dtype.
    """

    __slots__ = ("__weakref__", "layout", "storage")

    # With this, NumPy's operators give way to the tensor's, as in `np.float32(2) * x`.
    __array_ufunc__ = None
    # `==` is elementwise, so a tensor cannot be a key.
    __hash__: ClassVar[None] = None  # type: ignore[assignment]

    storage: S
    """The memory that holds the elements."""
    layout: Layout
    """Where each element lies in `storage`."""

    def __init__(self, storage: S, layout: Layout) -> None:
        if not isinstance(storage, Storage) or not isinstance(layout, Layout):
            got = f"{type(storage).__name__} and {type(layout).__name__}"
            raise DTypeError(needs("Tensor", "the arguments", "a Storage and a Layout (xnpy.asarray takes data)", got))
        if layout.start < 0 or layout.stop > storage.length:
            raise ArgumentError(needs("Tensor", "layout", f"within the storage's {storage.length} elements", layout))
        self.storage, self.layout = storage, layout

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self.layout.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.layout.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.layout.size

    @property
    def nbytes(self) -> int:
        """The bytes that a dense copy takes."""
        return self.layout.size * self.storage.dtype.itemsize

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.storage.dtype

    @property
    def device(self) -> Backend[S]:
        """The backend that holds the elements and computes on them."""
        return self.storage.owner

    @property
    def T(self) -> Tensor[S]:
        """The transpose of a matrix, as a view. For other ranks, use `mT` or `xnpy.permute_dims`."""
        if self.ndim != 2:
            raise ArgumentError(
                needs("T", "x", "a matrix (mT and permute_dims take other ranks)", f"shape {self.shape}")
            )
        return self.mT

    def copy(self) -> Tensor[S]:
        """A copy on the same device, contiguous and in row-major order."""
        result = allocate(self.storage.owner, self.storage.dtype, dense(self.layout.shape))
        write(result, self)
        return result

    def numpy(self) -> Array:
        """A copy as a NumPy array, once the device has finished. bfloat16 and float8 get the dtypes of `ml_dtypes`."""
        backend, storage = self.storage.owner, flat(self)
        if storage.length != self.layout.size:
            storage = backend.slice(storage, offset=0, count=self.layout.size)
        return backend.to_numpy(storage).reshape(self.layout.shape)

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers, or as one number for rank 0."""
        return self.numpy().tolist()

    def item(self) -> Any:
        """The element of a tensor that has exactly one, as a Python number."""
        if self.layout.size != 1:
            raise ArgumentError(
                needs("item", "x", "of one element (any and all reduce a condition)", f"shape {self.shape}")
            )
        return self.numpy().item()

    def to_device(self, device: Backend[U] | str, /, *, stream: None = None) -> Tensor[U]:
        """The tensor on `device`, a backend or its name: a view if it is there already, and else a copy.

        `stream` is there for the array API standard, and must be `None`.
        """
        if stream is not None:
            raise ArgumentError(needs("to_device", "stream", "None, as a backend has its own", stream))
        backend = registry.backend(device)
        if same_device(backend, self.storage.owner):
            return wrap(backend.slice(self.storage, offset=0, count=self.storage.length), self.layout)
        return wrap(backend.from_numpy(self.numpy()), dense(self.layout.shape))

    def __copy__(self) -> Tensor[S]:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Tensor[S]:
        return self.copy()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __index__(self) -> int:
        if self.layout.shape or self.dtype not in INTEGERS:
            raise DTypeError(needs("__index__", "x", "an integer of rank 0", f"{self.dtype} of shape {self.shape}"))
        return int(self)

    def __len__(self) -> int:
        if not self.layout.shape:
            raise DTypeError(needs("len", "x", "of rank 1 or more", "rank 0"))
        return self.layout.shape[0]

    def __iter__(self) -> Iterator[Tensor[S]]:
        return (self[i] for i in range(len(self)))

    if TYPE_CHECKING:
        # methods.py binds these.

        @property
        def mT(self) -> Tensor[S]:
            """A view with the last two axes exchanged."""

        @property
        def __cuda_array_interface__(self) -> dict[str, Any]: ...
        def __array__(self, /, dtype: Any = None, copy: bool | None = None) -> Array: ...
        def __dlpack__(
            self,
            /,
            *,
            stream: int | None = None,
            max_version: tuple[int, int] | None = None,
            dl_device: tuple[int, int] | None = None,
            copy: bool | None = None,
        ) -> Any: ...
        def __dlpack_device__(self, /) -> tuple[int, int]: ...
        def __reduce_ex__(self, protocol: SupportsIndex, /) -> tuple[Any, ...]: ...
        def __repr__(self) -> str: ...
        def __contains__(self, value: Any, /) -> bool: ...
        def __array_function__(self, /, function: Any, types: Any, args: Any, kwargs: Any) -> Any: ...
        def __array_namespace__(self, /, *, api_version: str | None = None) -> Any: ...
        def __getitem__(self, key: Subscript[S] | tuple[Subscript[S], ...], /) -> Tensor[S]: ...
        def __setitem__(self, key: Subscript[S] | tuple[Subscript[S], ...], value: Tensor[S] | float, /) -> None: ...

        def __matmul__(self, other: Tensor[S]) -> Tensor[S]: ...
        def __imatmul__(self, other: Tensor[S]) -> Self: ...
        def __neg__(self) -> Tensor[S]: ...
        def __pos__(self) -> Tensor[S]: ...
        def __abs__(self) -> Tensor[S]: ...
        def __invert__(self) -> Tensor[S]: ...
        def __add__(self, other: Tensor[S] | float) -> Tensor[S]: ...
        def __radd__(self, other: float) -> Tensor[S]: ...
        def __iadd__(self, other: Tensor[S] | float) -> Self: ...
        def __sub__(self, other: Tensor[S] | float) -> Tensor[S]: ...
        def __rsub__(self, other: float) -> Tensor[S]: ...
        def __isub__(self, other: Tensor[S] | float) -> Self: ...
        def __mul__(self, other: Tensor[S] | float) -> Tensor[S]: ...
        def __rmul__(self, other: float) -> Tensor[S]: ...
        def __imul__(self, other: Tensor[S] | float) -> Self: ...
        def __truediv__(self, other: Tensor[S] | float) -> Tensor[S]: ...
        def __rtruediv__(self, other: float) -> Tensor[S]: ...
        def __itruediv__(self, other: Tensor[S] | float) -> Self: ...
        def __floordiv__(self, other: Tensor[S] | float) -> Tensor[S]: ...
        def __rfloordiv__(self, other: float) -> Tensor[S]: ...
        def __ifloordiv__(self, other: Tensor[S] | float) -> Self: ...
        def __mod__(self, other: Tensor[S] | float) -> Tensor[S]: ...
        def __rmod__(self, other: float) -> Tensor[S]: ...
        def __imod__(self, other: Tensor[S] | float) -> Self: ...
        def __pow__(self, other: Tensor[S] | float) -> Tensor[S]: ...
        def __rpow__(self, other: float) -> Tensor[S]: ...
        def __ipow__(self, other: Tensor[S] | float) -> Self: ...
        def __and__(self, other: Tensor[S] | int) -> Tensor[S]: ...
        def __rand__(self, other: int) -> Tensor[S]: ...
        def __iand__(self, other: Tensor[S] | int) -> Self: ...
        def __or__(self, other: Tensor[S] | int) -> Tensor[S]: ...
        def __ror__(self, other: int) -> Tensor[S]: ...
        def __ior__(self, other: Tensor[S] | int) -> Self: ...
        def __xor__(self, other: Tensor[S] | int) -> Tensor[S]: ...
        def __rxor__(self, other: int) -> Tensor[S]: ...
        def __ixor__(self, other: Tensor[S] | int) -> Self: ...
        def __lshift__(self, other: Tensor[S] | int) -> Tensor[S]: ...
        def __rlshift__(self, other: int) -> Tensor[S]: ...
        def __ilshift__(self, other: Tensor[S] | int) -> Self: ...
        def __rshift__(self, other: Tensor[S] | int) -> Tensor[S]: ...
        def __rrshift__(self, other: int) -> Tensor[S]: ...
        def __irshift__(self, other: Tensor[S] | int) -> Self: ...
        def __lt__(self, other: Tensor[S] | float) -> Tensor[S]: ...
        def __le__(self, other: Tensor[S] | float) -> Tensor[S]: ...
        def __gt__(self, other: Tensor[S] | float) -> Tensor[S]: ...
        def __ge__(self, other: Tensor[S] | float) -> Tensor[S]: ...
        def __eq__(self, other: Tensor[S] | float) -> Tensor[S]: ...  # type: ignore[override]
        def __ne__(self, other: Tensor[S] | float) -> Tensor[S]: ...  # type: ignore[override]

        # NumPy's methods.

        def astype(self, /, dtype: DType, *, copy: bool = True) -> Tensor[S]:
            """A copy in `dtype`, as by `xnpy.astype`. With `copy=False`, a tensor of that dtype is not copied."""

        def reshape(self, /, *shape: int | Sequence[int], copy: bool | None = None) -> Tensor[S]:
            """The elements under a new shape, as by `xnpy.reshape`. Give the lengths singly, or in a sequence."""

        def flatten(self, /) -> Tensor[S]:
            """A copy of the elements in row-major order, as a vector."""

        def ravel(self, /) -> Tensor[S]:
            """The elements in row-major order as a vector, which is a view if the strides allow one."""

        def transpose(self, /, *axes: int | Sequence[int]) -> Tensor[S]:
            """A view with all the axes in the order given, by default reversed. `swapaxes` exchanges just two."""

        def swapaxes(self, /, axis1: int, axis2: int) -> Tensor[S]:
            """A view with two axes exchanged."""

        def squeeze(self, /, axis: Ints | None = None) -> Tensor[S]:
            """A view without the axes of length 1 that `axis` names, or by default without all such axes."""

        def clip(self, /, min: Tensor[S] | float | None = None, max: Tensor[S] | float | None = None) -> Tensor[S]:
            """The elements raised to at least `min` and lowered to at most `max`, as by `xnpy.clip`."""

        def sum(self, /, axis: Ints | None = None, dtype: DType | None = None, *, keepdims: bool = False) -> Tensor[S]:
            """The sum along one axis, several, or by default all, as by `xnpy.sum`."""

        def prod(self, /, axis: Ints | None = None, dtype: DType | None = None, *, keepdims: bool = False) -> Tensor[S]:
            """The product along one axis, several, or by default all, as by `xnpy.prod`."""

        def mean(self, /, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor[S]:
            """The mean along one axis, several, or by default all, as by `xnpy.mean`."""

        def max(self, /, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor[S]:
            """The largest element along one axis, several, or by default all, as by `xnpy.max`."""

        def min(self, /, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor[S]:
            """The smallest element along one axis, several, or by default all, as by `xnpy.min`."""

        def any(self, /, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor[S]:
            """Whether any element is true along one axis, several, or by default all, as by `xnpy.any`."""

        def all(self, /, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor[S]:
            """Whether every element is true along one axis, several, or by default all, as by `xnpy.all`."""

        def argmax(self, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor[S]:
            """The position of the largest element along `axis`, or in the flattened tensor, as by `xnpy.argmax`."""

        def argmin(self, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor[S]:
            """The position of the smallest element along `axis`, or in the flattened tensor, as by `xnpy.argmin`."""

        def var(self, /, axis: Ints | None = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor[S]:
            """The variance, as by `xnpy.var` with `ddof` for its `correction`."""

        def std(self, /, axis: Ints | None = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor[S]:
            """The standard deviation, as by `xnpy.std` with `ddof` for its `correction`."""

        def cumsum(self, /, axis: int | None = None, dtype: DType | None = None) -> Tensor[S]:
            """The running sums along `axis`, or of the flattened tensor, as by `xnpy.cumulative_sum`."""

        def cumprod(self, /, axis: int | None = None, dtype: DType | None = None) -> Tensor[S]:
            """The running products along `axis`, or of the flattened tensor, as by `xnpy.cumulative_prod`."""


_new = object.__new__


def wrap(storage: S, layout: Layout) -> Tensor[S]:
    """`Tensor(storage, layout)` without its checks, for a layout that is known to fit."""
    tensor: Tensor[S] = _new(Tensor)
    tensor.storage, tensor.layout = storage, layout
    return tensor


def allocate(backend: Backend[S], dtype: DType, layout: Layout) -> Tensor[S]:
    """An uninitialised tensor with a dense layout, or a permutation of one."""
    tensor: Tensor[S] = _new(Tensor)
    tensor.storage, tensor.layout = backend.alloc_uninit(dtype, count=layout.size), layout
    return tensor


def flat(x: Tensor[S]) -> S:
    """A storage that starts with x's elements in row-major order, as dense ops need: a view, or else a copy."""
    layout = x.layout
    if not layout.is_contiguous:
        return x.copy().storage
    return x.storage.owner.slice(x.storage, offset=layout.start, count=layout.size) if layout.start else x.storage


def write(dst: Tensor[S], src: Tensor[S]) -> None:
    """Copy src into dst. They have one shape, and share no memory."""
    dst.storage.owner.copy_strided(dst.storage, src.storage, dst_layout=dst.layout, src_layout=src.layout)
