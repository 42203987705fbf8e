"""Tests run on the default device. With no device they fail; none is skipped for that."""

import pytest

import memruntime as mr

# "eager" lowers every size threshold, so that small arrays take the paths of large ones.
PATHS = ["", "eager", "gpu,eager", "plain"]


@pytest.fixture(scope="session")
def managers():
    """One manager for each setting of the paths, so that kernels are built once."""
    made = {}

    def get(paths=""):
        if paths not in made:
            made[paths] = mr.MemoryManager(paths=paths)
        return made[paths]

    yield get
    for manager in made.values():
        manager.allocator().validate()
        manager.close()


@pytest.fixture
def manager(managers):
    """A shared manager with the device's own paths."""
    return managers("")


@pytest.fixture(params=PATHS, ids=lambda paths: paths or "default")
def any_manager(request, managers):
    """A shared manager, once for each way of forcing the paths."""
    return managers(request.param)


@pytest.fixture
def fresh(manager):
    """Makes managers with clean books, and closes them afterwards."""
    made = []

    def make(**options):
        made.append(mr.MemoryManager(queue=manager.queue, **{"paths": "", **options}))
        return made[-1]

    yield make
    for each in made:
        each.close()
