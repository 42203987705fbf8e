"""Random sequences of every operation agree with a NumPy model of the bytes.

For a long run, on the paths that MEMRUNTIME_PATHS names or else the device's own:

    MEMRUNTIME_MODEL_OPERATIONS=1000000 pytest tests/test_model.py -k long_run

MEMRUNTIME_MODEL_SEED sets the first seed. A failure names the one that repeats it.
MEMRUNTIME_MODEL_LIMIT=moves or =spills runs it under a tight limit.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import isolated
import model
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import memruntime as mr
from memruntime.allocators.slabset import SlabSet
from memruntime.storage.backing import DeviceBacking
from memruntime.storage.replicas import Replicas
from memruntime.storage.spill import Spill
from memruntime.transfer.handle import Landing

pytestmark = pytest.mark.usefixtures("quick_collections")

LIMIT = 2 << 20  # the operands of the model's largest command fit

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


@pytest.mark.parametrize("paths", ["amd,eager", "mobile,eager", "shared_images=0"])
def test_other_presets(fresh, paths):
    model.run(fresh(paths=paths, limit=LIMIT, spill=True), model.FEW_FORMATS, 700, spills=True)


@pytest.mark.parametrize("spill", [False, True], ids=["moves", "spills"])
@pytest.mark.parametrize("paths", ["", "gpu,eager"])
def test_under_a_tight_limit(fresh, paths, spill):
    manager, spilled = fresh(paths=paths, limit=LIMIT, spill=spill), [0]
    stats = manager.allocator().stats

    def watch():
        spilled[0] = spilled[0] or stats().spilled_bytes

    model.run(manager, model.FEW_FORMATS, 1500, after_step=watch if spill else None, spills=spill)
    assert spilled[0] if spill else stats().moves
    assert stats().peak_reserved_bytes <= LIMIT
    assert stats().requested_bytes == stats().spilled_bytes == 0


@pytest.mark.parametrize(("paths", "spill"), [("eager", False), ("", True), ("gpu,eager", True)])
def test_threads_under_a_tight_limit(fresh, paths, spill):
    manager = fresh(paths=paths, limit=2 * LIMIT, spill=spill)

    def work(seed):
        return model.run(manager, model.FEW_FORMATS, 300, seed, spills=spill, alone=False)

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(work, range(4))) == 1200
    assert manager.allocator().stats().peak_reserved_bytes <= 2 * LIMIT


def test_resident_memory_stays_under_the_limit(manager):
    if not manager.paths.shared_memory:
        pytest.skip("the device's memory is not the process's")
    isolated.run_alone(isolated.model_within_resident_memory)


@pytest.mark.timeout(0)
def test_long_run(managers, fresh, capsys):
    operations = int(os.environ.get("MEMRUNTIME_MODEL_OPERATIONS", 2000))
    seed = int(os.environ.get("MEMRUNTIME_MODEL_SEED", 0))
    paths, tight = (os.environ.get(f"MEMRUNTIME_{name}", "") for name in ("PATHS", "MODEL_LIMIT"))
    spill = tight == "spills"
    manager = fresh(paths=paths, limit=2 * LIMIT, spill=spill) if tight else managers(paths)
    done = model.run(manager, model.ALL_FORMATS, operations, seed, spills=spill)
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
    step = model.Model.step

    def checked(self, name):  # at once, before the broken books can do other harm
        step(self, name)
        step(self, "check_books")

    monkeypatch.setattr(SlabSet, "merge", SlabSet.open)
    monkeypatch.setattr(model.Model, "step", checked)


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


def break_moves(monkeypatch):
    """A block gets its new place, and its bytes stay behind."""
    monkeypatch.setattr(DeviceBacking, "move", lambda self, block, *_: block.slab.recall_handles())


def break_spills(monkeypatch):
    """A Storage that has left once is taken for clean ever after."""
    evict_one = Spill.evict_one

    def careless(spill, in_use):
        for ref in list(spill._resident):
            if (replicas := ref()) and replicas.host is not None and replicas not in in_use:
                replicas.holders.change(0, replicas.nbytes, lambda g: g | {replicas.host})
        return evict_one(spill, in_use)

    monkeypatch.setattr(Spill, "evict_one", careless)


def break_ordering(monkeypatch):
    """The next use of some bytes no longer waits for an upload to them."""
    monkeypatch.setattr(Landing, "before", lambda *_: None)


WRONG_BYTES = "bytes differ|other texels"


@pytest.mark.parametrize(
    ("sabotage", "options", "symptom"),
    [
        (break_coherence, {}, WRONG_BYTES),
        (break_merging, {}, "merged gaps"),
        (break_lifetime, {}, f"{WRONG_BYTES}|wrong memory is live|was released"),
        (break_moves, {"limit": LIMIT}, WRONG_BYTES),
        (break_spills, {"limit": LIMIT, "spill": True}, WRONG_BYTES),
        (break_ordering, {}, f"{WRONG_BYTES}|for no reason"),
    ],
)
def test_model_notices(sabotage, options, symptom, fresh, monkeypatch):
    manager = fresh(**options)
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        model.run(manager, model.FEW_FORMATS, 20_000, spills="spill" in options)
