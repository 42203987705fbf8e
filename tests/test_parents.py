"""OpenCL leaves it undefined to use a buffer and a sub-buffer of it at the same time."""

import weakref

import model
import pyopencl as cl
import pytest

from memruntime.device import driver
from memruntime.interop.leases import Lease

COMMANDS = "read_buffer", "write_buffer", "copy_buffer", "fill_buffer", "map_buffer"
IMAGE_COPIES = "image_to_buffer", "buffer_to_image"


class Watch:
    """Notes the commands that have both, or that have the parent of what another queue may use."""

    def __init__(self, monkeypatch, paths):
        self._excused = () if paths.sub_buffer_image_copies else IMAGE_COPIES  # it has no choice
        self.faults, self.parts_seen = [], 0
        self._arguments, self._elsewhere = {}, []
        set_arg, launch, use_on = cl.Kernel.set_arg, driver.launch, Lease.use_on

        def noting(kernel, index, value):
            self._arguments.setdefault(kernel.int_ptr, {})[index] = _family(value)
            set_arg(kernel, index, value)

        def launching(queue, kernel, *rest):
            self._check(kernel.function_name, self._arguments.pop(kernel.int_ptr, {}).values())
            return launch(queue, kernel, *rest)

        def lending(lease, queue, **options):
            use_on(lease, queue, **options)
            if lease.queues and (family := _family(lease.handle)) and family[1]:
                self._elsewhere.append((weakref.ref(lease), family[1], lease.block))

        monkeypatch.setattr(cl.Kernel, "set_arg", noting)
        monkeypatch.setattr(driver, "launch", launching)
        monkeypatch.setattr(Lease, "use_on", lending)
        for name in COMMANDS + IMAGE_COPIES:
            monkeypatch.setattr(driver, name, self._checked(name, getattr(driver, name)))

    def _checked(self, name, call):
        def command(*arguments, **options):
            self._check(name, map(_family, arguments))
            return call(*arguments, **options)

        return command

    def _check(self, name, families):
        families = [each for each in families if each]
        buffers, parents = ({family[i] for family in families} for i in (0, 1))
        self.parts_seen += any(parents)
        if buffers & parents:
            self.faults.append(f"{name} has a buffer and a part of it")
        self._elsewhere = [each for each in self._elsewhere if each[0]() and each[0]().exposures]
        # Commands on the exported block itself are put in order with the other queue.
        shared = {parent for _, parent, block in self._elsewhere if block.size < block.slab.size}
        if buffers & shared and name not in self._excused:
            self.faults.append(f"{name} has the parent of what another queue has")


def _family(value):
    """The addresses of a buffer and of its parent."""
    value = getattr(value, "under", value)
    if not isinstance(value, cl.Buffer):
        return None
    parent = driver.parent_of(value)
    return value.int_ptr, parent and parent.int_ptr


@pytest.mark.parametrize("paths", ["plain", "gpu,eager", "amd,eager", "mobile"])
def test_no_command_has_a_sub_buffer_and_its_parent(fresh, monkeypatch, paths):
    manager = fresh(paths=paths)
    watch = Watch(monkeypatch, manager.paths)
    model.run(manager, model.FEW_FORMATS, 1000, seed=3000)
    assert watch.parts_seen and not set(watch.faults)
