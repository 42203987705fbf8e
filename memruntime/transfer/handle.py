"""The handle of a copy that is under way."""

from collections.abc import Callable
from typing import Any

import pyopencl as cl

from memruntime.device import driver
from memruntime.errors import DeviceError
from memruntime.host import in_flight
from memruntime.host.background import Background
from memruntime.layout.dtypes import Array
from memruntime.layout.layout import Layout
from memruntime.storage.replicas import Replicas
from memruntime.storage.runtime import Runtime


class Transfer:
    """What `copy_async` gives. Dropping it neither waits nor cancels."""

    def __init__(self, target: Any, *stages: Stage) -> None:
        self._target = target
        self._stages = stages

    @property
    def done(self) -> bool:
        return all(stage.settle(wait=False) for stage in self._stages)

    def wait(self) -> Any:
        """The destination, once the copy is over. Raises if it failed."""
        failure = None
        for stage in self._stages:
            stage.settle(wait=True)
            failure, stage.failure = failure or stage.error, None
        if failure is not None:
            raise failure
        return self._target

    def __repr__(self) -> str:
        return f"Transfer(done={self.done})"


class Stage:
    """One crossing of the link: commands on some queue, and perhaps a copy on the host.

    Where the commands are not yet on the manager's queue, a `landing` puts them in order with it.
    That happens at the next use of the bytes, so that other work need not wait meanwhile.
    """

    def __init__(self, runtime: Runtime, inward: bool) -> None:
        self.runtime = runtime
        self.inward = inward
        self.events: list[cl.Event] = []
        self.background: Background | None = None
        self.earlier: list[Stage] = []  # must have done with the array before the host touches it
        self.uses: list[in_flight.Use] = []
        self.landing: Landing | None = None
        self.kept: list[object] = []  # memory that another queue works on
        self.staged_bytes = 0
        self.relay: tuple[Array, Array] | None = None  # a download's array, and its staged copy
        self.error: BaseException | None = None
        self.failure: BaseException | None = None  # the same, until someone has been told
        self._over = False

    def wait_for_array(self) -> None:
        background = self.background  # another thread may settle this meanwhile
        if background is not None:
            background.finish()
        if background is None or not self.inward:
            self._wait_for_events()

    def wait_for_earlier(self) -> None:
        """Oldest first, and with no recursion, since a chain of them can be long."""
        stack = list(self.earlier)
        while stack:
            stage = stack[-1]
            if waiting := [each for each in stage.earlier if not each.has_left_array]:
                stack += waiting
            else:
                stack.pop().wait_for_array()
        failed = next((each for each in self.earlier if each.error and not each.inward), None)
        self.earlier = []
        if failed is not None and self.inward:
            raise DeviceError(f"the copy that was to fill its source failed: {failed.error}")

    @property
    def has_left_array(self) -> bool:
        background, events = self.background, self.events
        if self._over or background is not None:
            return self._over or (background is not None and background.done)
        return not events or events[-1].command_execution_status <= 0

    def settle(self, wait: bool) -> bool:
        if self._over:
            return True
        if (background := self.background) is not None:
            if not (wait or background.done):
                return False
            background.finish()
            self.fail(background.failure)
        if wait:  # first, so that landing has nothing to hold the manager's queue up for
            self._wait_for_events()
        if (landing := self.landing) is not None and not landing.settle(wait):
            return False
        if not wait and any(event.command_execution_status > 0 for event in self.events[::-1]):
            return False
        self._wait_for_events()
        for use in self.uses:
            in_flight.end(use)
        self.background, self.relay, self.staged_bytes, self._over = None, None, 0, True
        self.events, self.uses, self.kept, self.earlier = [], [], [], []
        return True

    def fail(self, error: BaseException | None) -> None:
        if error is not None and self.error is None:
            error = driver.translate(error) if isinstance(error, cl.Error) else error
            self.error = self.failure = error.with_traceback(None)

    def _wait_for_events(self) -> None:
        for event in self.events[::-1]:
            try:
                event.wait()
            except cl.Error as error:
                self.fail(error)


class Landing:
    """Watches the bytes [start, stop), and calls `land()` before their next use."""

    in_place = False

    def __init__(
        self, stage: Stage, replicas: Replicas, start: int, stop: int, land: Callable[[], None]
    ) -> None:
        self.start, self.stop = start, stop
        self._stage = stage
        self._replicas = replicas
        self._land = land
        self._under_way = False
        stage.landing = self
        replicas.watchers.add(self)

    def before(self, replicas: Replicas, layout: Layout) -> None:
        if layout.start < self.stop and self.start < layout.stop:
            self._now()

    def after(self, replicas: Replicas, layout: Layout, wrote: bool) -> None:
        pass

    def settle(self, wait: bool) -> bool:
        """False if it has to be left for later."""
        stage, runtime = self._stage, self._stage.runtime
        if runtime.device.refusal:
            return True
        if not wait and any(event.command_execution_status > 0 for event in stage.events[::-1]):
            return False
        runtime.unrecorded(lambda: None if self._replicas in runtime.in_use else self._now())
        return stage.landing is None

    def _now(self) -> None:
        stage = self._stage
        if self._under_way or stage.landing is None:
            return
        try:
            self._under_way = True
            if stage.inward and (background := stage.background) is not None:
                background.finish()
                stage.fail(background.failure)
            stage.runtime.at_rest(self._land)
        except Exception as error:
            stage.fail(error)
        finally:
            self._under_way = False
        self._replicas.watchers.discard(self)
        stage.landing = None
