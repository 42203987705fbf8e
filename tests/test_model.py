"""Random sequences of every operation agree with a NumPy model of the bytes.

For a long run, on the paths that MEMRUNTIME_PATHS names or else the device's own:

    MEMRUNTIME_MODEL_OPERATIONS=1000000 pytest tests/test_model.py -k long_run

MEMRUNTIME_MODEL_SEED sets the first seed. A failure names the one that repeats it.
"""

import os

import model
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import memruntime as mr
from memruntime.allocators.slabset import SlabSet
from memruntime.storage.replicas import Replicas

SETTINGS = settings(
    max_examples=15,
    stateful_step_count=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def as_rule(name):
    def apply(machine, seed):
        machine.model.random.seed(seed)
        machine.model.step(name)

    apply.__name__ = name
    return rule(seed=st.integers(0, 2**32))(apply)


class Machine(RuleBasedStateMachine):
    def __init__(self, manager):
        super().__init__()
        self.model = model.Model(manager, model.FEW_FORMATS)

    def teardown(self):
        try:
            self.model.check_everything()
        finally:
            self.model.close()


for operation in model.WEIGHTS:
    setattr(Machine, operation, as_rule(operation))


def test_state_machine_agrees_with_numpy(any_manager):
    run_state_machine_as_test(lambda: Machine(any_manager), settings=SETTINGS)


def test_seeded_loop_agrees_with_numpy(any_manager):
    model.run(any_manager, model.FEW_FORMATS, 2000, seed=1000)


@pytest.mark.timeout(0)
def test_long_run(managers, capsys):
    operations = int(os.environ.get("MEMRUNTIME_MODEL_OPERATIONS", 2000))
    seed = int(os.environ.get("MEMRUNTIME_MODEL_SEED", 0))
    manager = managers(os.environ.get("MEMRUNTIME_PATHS", ""))
    done = model.run(manager, model.ALL_FORMATS, operations, seed)
    with capsys.disabled():
        print(f"\n{done:,} operations agreed with the model on {manager.device.name}")


def break_coherence(monkeypatch):
    """A write to the buffer no longer makes the images stale."""
    begin_write = Replicas.begin_write

    def forgetful(replicas, block, layout):
        return block.slab.is_image and begin_write(replicas, block, layout)

    monkeypatch.setattr(Replicas, "begin_write", forgetful)


def break_merging(monkeypatch):
    """A freed block no longer joins its neighbours."""
    monkeypatch.setattr(SlabSet, "merge", SlabSet.open)


def break_lifetime(monkeypatch):
    """`release` no longer waits for exported handles."""
    release = mr.Storage.release

    def hasty(storage):
        replicas = storage.replicas
        if replicas is not None and replicas.buffer is not None and not replicas.foreign:
            replicas.dead, replicas.buffer.pins = True, 0
            storage.allocator.give(replicas.buffer)
        release(storage)

    monkeypatch.setattr(mr.Storage, "release", hasty)


@pytest.mark.parametrize(
    ("sabotage", "symptom"),
    [
        (break_coherence, "bytes differ|other texels"),
        (break_merging, "merged gaps"),
        (break_lifetime, "bytes differ|wrong memory is live"),
    ],
)
def test_model_notices(sabotage, symptom, fresh, monkeypatch):
    manager = fresh()
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        model.run(manager, model.FEW_FORMATS, 20_000)
