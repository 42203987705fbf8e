"""Where a run that nobody waits for keeps its inputs and results, outside the arena."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from memruntime.device.device import join_queues
from memruntime.kernels.batch import Batch, Spec, in_scope, layouts, new_batch
from memruntime.layout.scopes import GLOBAL
from memruntime.storage.allocator import Allocator
from memruntime.transfer.link import Link


class Lane:
    """Buffers for one run in flight. Over a `link` with a private queue, they are filled and
    emptied while the manager's queue works on another run.
    """

    def __init__(
        self,
        allocator: Allocator,
        link: Link,
        inputs: Mapping[Hashable, Spec],
        results: Mapping[Hashable, Spec],
    ) -> None:
        self._link = link
        self._queue = allocator.device.queue
        self._overlaps = link.queue is not self._queue
        self._inputs, self._results = (
            {
                id: new_batch(allocator, layouts(in_scope(spec, GLOBAL)))
                for id, spec in specs.items()
            }
            for specs in (inputs if self._overlaps else {}, results)
        )
        self.targets = {
            id: batch if isinstance(results[id], tuple) else batch[0]
            for id, batch in self._results.items()
        }
        if self._overlaps:
            join_queues(link.queue, self._queue)

    def load(self, inputs: dict[Hashable, Any]) -> None:
        """Replace the host arrays among `inputs` by copies on the device."""
        for id, batch in self._inputs.items():
            given = inputs[id]
            if isinstance(given, np.ndarray):
                if given.shape != batch.layout[0].shape:
                    batch = self._inputs[id] = Batch(
                        batch.storage, [batch.layout[0].dense(given.shape)]
                    )
                batch._send(self._link, [given])
                inputs[id] = batch[0]
            elif isinstance(given, list) and all(isinstance(each, np.ndarray) for each in given):
                batch._send(self._link, given)
                inputs[id] = batch
        if self._overlaps:
            join_queues(self._queue, self._link.queue)

    def unload(self) -> dict[Hashable, Any]:
        """Call once the run is complete."""
        arrays = {id: batch._receive(self._link) for id, batch in self._results.items()}
        return {
            id: each if isinstance(self.targets[id], Batch) else each[0]
            for id, each in arrays.items()
        }
