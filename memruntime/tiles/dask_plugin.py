"""What Dask loads through its `dask.sizeof` entry point, in every process that imports it.

Tensors need no serialiser: Dask sends their pickles with the bytes out of band, and they arrive on
`default_manager()`.
"""

from operator import attrgetter
from typing import Any

from memruntime.manager import device_choosers
from memruntime.tensor import Tensor
from memruntime.tiles.dask_workers import choose_device


def register(sizeof: Any) -> None:
    sizeof.register(Tensor, attrgetter("nbytes"))
    if choose_device not in device_choosers:
        device_choosers.append(choose_device)
