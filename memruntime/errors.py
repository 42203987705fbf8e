"""Every error that the library raises. Each is also the built-in that a NumPy user would catch."""


class Error(Exception):
    """The base of all memruntime errors."""


class OutOfMemoryError(MemoryError, Error):  # in the other order, Dask cannot unpickle it
    """The limit or the driver refused an allocation, even after the caches were dropped."""


class ArgumentError(Error, ValueError):
    """A shape, offset, scope or other value cannot be used."""


class ArgumentTypeError(Error, TypeError):
    """An argument is of the wrong kind, or there are too many or too few."""


class DTypeError(ArgumentTypeError, ArgumentError):
    """A dtype is unsupported, or differs from the one needed."""


class ScopeError(ArgumentTypeError, ArgumentError):
    """A tensor's scope does not suit the kernel parameter that it is passed for."""


class OutOfRangeError(ArgumentError, OverflowError):
    """A Python number does not fit the dtype."""


class IndexingError(Error, IndexError):
    """An index is out of range, or of a kind that cannot give a view."""


class AxisError(IndexingError, ArgumentError):
    """An axis number is out of range."""


class StateError(Error, RuntimeError, ValueError):
    """The object was released, closed or mapped, or belongs to the parent of a fork."""


class DeviceError(Error, RuntimeError):
    """No device fits, the device lacks a feature, or its driver failed."""


class BuildError(DeviceError):
    """OpenCL source did not compile."""


class KernelNameError(Error, AttributeError):
    """A program has no kernel of that name."""


class ExportError(Error, BufferError):
    """Memory cannot be shared in the way that was asked."""


class CaptureError(Error, RuntimeError):
    """A captured function does something that a replay could not repeat."""


class CorruptionError(Error, RuntimeError):
    """Guard bytes were overwritten, or an invariant of a pool or plan does not hold."""


class FileError(Error, ValueError):
    """A trace, snapshot or array file cannot be read or written."""
