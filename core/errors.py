"""Every error derives from `XnpyError` and from the builtin that a caller would catch."""


class XnpyError(Exception):
    """The base of every error that xnpy raises."""


class ArgumentError(XnpyError, ValueError):
    """A shape, size, bound, overlap or option that the op cannot take."""


class DeviceMismatchError(ArgumentError):
    """Operands that live on different devices."""


class DTypeError(XnpyError, TypeError):
    """A dtype, or a Python type, that the op cannot take."""


class IndexRangeError(XnpyError, IndexError):
    """An index, an id, or a `pos` or `kv_len` on the device, that is out of range."""


class AxisError(ArgumentError, IndexRangeError):
    """An axis that the tensor lacks. The array API standard asks for an IndexError."""


class OutOfMemoryError(XnpyError, MemoryError):
    """An allocation that the device cannot serve."""


class UnsupportedError(XnpyError, NotImplementedError):
    """A valid request that this backend does not implement."""


class DriverError(XnpyError, RuntimeError):
    """A failure in a driver, a compiler or a vendor library."""


class BackendUnavailableError(XnpyError, RuntimeError):
    """A backend that is unknown, or cannot run on this machine."""


class BackendDefinitionError(XnpyError, TypeError):
    """A backend class that does not fit the protocol."""


class ExchangeError(XnpyError, BufferError):
    """Memory that cannot be shared with another library as it was asked to be."""


class CaptureError(XnpyError, RuntimeError):
    """Something that a captured function must not do, such as a read-back."""


class NonFiniteError(XnpyError, FloatingPointError):
    """A NaN or an infinity that `check_finite` has found."""


class FileFormatError(XnpyError, ValueError):
    """A weight file that cannot be read."""


class MissingFileError(FileFormatError, FileNotFoundError):
    """A weight file or shard that does not exist."""


class MissingWeightError(ArgumentError, KeyError):
    """A name that is not among the weights."""

    # KeyError would put the message in quotes.
    __str__ = ArgumentError.__str__


class FileWriteError(XnpyError, OSError):
    """A file that could not be written. Whatever was there before is untouched."""


class HostFallbackWarning(RuntimeWarning):
    """A default op moved data through the host because the backend has no code of its own for it."""


class CompileWarning(RuntimeWarning):
    """A compiled function runs uncompiled, as it does something that a replay could not repeat."""


def needs(op: str, argument: str, needed: object, got: object) -> str:
    """The one wording for a refused argument."""
    return f"{op}: {argument} must be {needed}, got {got}"


def type_name(x: object) -> str:
    """With its module, since PyTorch has a `Tensor` too."""
    return f"{type(x).__module__}.{type(x).__name__}".removeprefix("builtins.")


def out_of_range(op: str, argument: str, value: int, low: int, high: int) -> IndexRangeError:
    """The error for a value on the device that is not from `low` to `high`."""
    return IndexRangeError(needs(op, argument, f"from {low} to {high}", value))


def bad_id(op: str, value: int, dim: int) -> IndexRangeError:
    """The error for an id outside an axis of `dim` entries."""
    return out_of_range(op, "ids", value, -dim, dim - 1)


def captured_read_back() -> CaptureError:
    """The error for looking at a tensor while a function is being captured."""
    return CaptureError(
        "capture: the function read a tensor back (numpy, item, a condition, an export or a move to another device), "
        "but nothing has been computed yet; return the tensor and read it after the replay"
    )
