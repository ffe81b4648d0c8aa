"""Pacing, scheduling and capacity, on a clock that the tests move."""

import numpy as np
import pytest

from meanvc_core.presets import presets
from meanvc_core.runtime.enrolment import Reference
from meanvc_service.pacing import Pacer
from meanvc_service.workers import scheduler, wire
from meanvc_service.workers.capacity import Capacity, Kind, default_workers, usable_cores

CHUNK = np.zeros(320, np.float32).tobytes()


class Rig:
    def __init__(self, engine, setup):
        self.now, self.replies, self._setup, self.keys = 100.0, [], setup, set()
        self.scheduler = scheduler.Scheduler(
            {"base": engine}, {}, self.replies.append, lambda: self.now
        )

    def send(self, key, chunks=1, live=True):
        if key not in self.keys:
            self.keys.add(key)
            self.scheduler.accept(wire.Open(key, self._setup))
        deadline = self.now + 0.2 if live else None
        self.scheduler.accept(wire.Convert(key, CHUNK * chunks, self.now, deadline))

    def step(self):
        """The chunks that the next step converts, by stream."""
        self.replies.clear()
        self.wait = self.scheduler.work()
        steps = [reply.chunks for reply in self.replies if isinstance(reply, wire.Converted)]
        return {key: len(data) // len(CHUNK) for step in steps for key, data in step.items()}


@pytest.fixture
def rig(engine, timbres, fast):
    free = len(engine._free)
    yield (rig := Rig(engine, wire.Setup("base", timbres["lark"], fast, 0, 0)))
    for key in rig.keys:
        rig.scheduler.accept(wire.Close(key))
    assert len(engine._free) == free


def test_a_lone_stream_never_waits(rig):
    for _ in range(3):
        rig.send(0)
        assert rig.step() == {0: 1}
    assert (rig.step(), rig.wait) == ({}, None)


def test_a_busy_worker_gathers_a_batch_for_a_moment(rig):
    for key in range(10):
        rig.send(key)
    assert len(rig.step()) == 10
    rig.send(0)
    assert rig.step() == {}
    assert 0 < rig.wait <= scheduler.MAX_GATHER_SECONDS
    rig.send(1)
    rig.now += scheduler.MAX_GATHER_SECONDS
    assert rig.step() == {0: 1, 1: 1}


def test_background_work_yields_to_live_audio_but_is_never_starved(rig):
    rig.step()
    rig.send(9, chunks=200, live=False)
    assert rig.step() == {9: 96}
    rig.send(0)
    assert rig.step() == {0: 1}
    assert rig.step() == {9: 12}
    rig.now += 0.1
    rig.send(0)
    assert [rig.step(), rig.step()] == [{9: 12}, {0: 1}]


def test_late_live_audio_is_skipped_and_background_audio_is_not(rig):
    rig.send(0, chunks=2)
    rig.send(0)
    rig.send(0, chunks=4, live=False)
    rig.now += 5
    assert rig.step() == {0: 4}
    assert rig.replies[0] == wire.Skipped(0, 3 * 320)


def test_live_steps_run_between_an_enrolments_and_closing_it_frees_its_slot(rig):
    rig.step()
    rig.keys.add(5)
    rig.scheduler.accept(wire.Enrol(5, "base", Reference(presets()["lark"].reference()), True))
    assert (rig.step(), rig.wait) == ({}, 0)
    rig.send(0)
    assert rig.step() == {0: 1}


def test_a_fast_clock_and_a_burst_are_live_but_a_fast_sender_is_not():
    pacer = Pacer(0.2, now=0)
    assert all(pacer.deadline(0.02, now=tick * 0.019) for tick in range(10_000))
    burst = [pacer.deadline(0.02, now=500) for _ in range(60)]
    assert burst[0] == pytest.approx(500.216)
    assert burst[45] == pytest.approx(500.936)
    assert burst[51:] == [None] * 9


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"cpu.max": "50000 100000\n"}, 0.5),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "25000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.25),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_cores_follow_the_containers_quota(tmp_path, files, quota):
    (tmp_path / "cpu").mkdir()
    visible = usable_cores(tmp_path)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == (quota or visible)


def test_capacity_is_set_by_whatever_runs_out_first():
    def capacity(cores):
        return Capacity({fast: 0.01, relaxed: 0.005}, 0.01, cores, default_workers(cores))

    fast, relaxed = Kind("base", "fast"), Kind("base", "relaxed")
    assert [capacity(cores).workers for cores in (0.5, 1, 2, 4.5)] == [1, 1, 1, 3]
    assert capacity(1).streams < capacity(2).streams == 75
    assert capacity(8).streams == capacity(64).streams < 7 * 75
    assert capacity(2).streams_of(relaxed) == 150
    assert (
        capacity(8).weight(fast, 48000, "webrtc")
        > capacity(8).weight(fast, 48000, "websocket")
        > 1.5
    )
