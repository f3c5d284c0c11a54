"""A made-up host feeds a made-up GPU, so each candidate's true time is known."""

import functools
import random
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from cudnn_jax._primitive.tuning import clock, trial

MICROSECOND = 1e-6


class Machine:
    """The host is `slowdown` times slower than usual for its first `slow_seconds`."""

    def __init__(self):
        self.now = self.gpu_is_free = self.slow_seconds = 0
        self.slowdown = 1
        self.looped = []

    def call(self, on_gpu, on_host):
        self.now += on_host * MICROSECOND * (self.slowdown if self.now < self.slow_seconds else 1)
        self.gpu_is_free = max(self.now, self.gpu_is_free) + on_gpu * MICROSECOND

    def block_until_ready(self, _):
        self.now = max(self.now, self.gpu_is_free)

    def repeated(self, call):
        on_gpu, on_host = call.args
        self.looped.append(on_gpu)
        return functools.partial(self.call, clock.REPEATS * on_gpu, on_host)

    def time(self, *costs):
        """What a trial makes of each candidate's microseconds on the GPU and on the host."""
        calls = (functools.partial(self.call, *each) for each in costs)
        candidates = {place: trial._Candidate(call, call) for place, call in enumerate(calls)}
        with ThreadPoolExecutor(1) as pool:
            seconds = trial._Trial._time(pool, candidates, [], rounds=7, seconds_per_turn=0.01)
        return [seconds[place] / MICROSECOND for place in candidates]


@pytest.fixture
def made_up(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(clock, "time", types.SimpleNamespace(perf_counter=lambda: machine.now))
    monkeypatch.setattr(clock, "jax", machine)
    monkeypatch.setattr(clock, "repeated", machine.repeated)
    monkeypatch.setattr(trial, "_compile", lambda loop: loop)
    return machine


@pytest.mark.parametrize(
    "costs",
    [[(47, 70), (33, 110)], [(200, 40), (160, 260)], [(90, 300), (60, 500)]],
    ids=["both short", "only the winner's dispatch is long", "a very slow host"],
)
def test_a_longer_dispatch_does_not_lose_a_contest(made_up, costs):
    # The first dispatch of each turn still shows.
    assert made_up.time(*costs) == pytest.approx([on_gpu for on_gpu, _ in costs], rel=0.06)


@pytest.mark.parametrize("slow_seconds", [0.02 * n for n in range(1, 12)])
def test_a_host_that_speeds_up_during_the_timing(made_up, slow_seconds):
    made_up.slowdown, made_up.slow_seconds = 3, slow_seconds
    assert made_up.time((54, 25), (40, 45)) == pytest.approx([54, 40], rel=0.03)


@pytest.mark.parametrize("seed", range(30))
def test_the_fastest_on_the_gpu_wins(made_up, seed):
    rng = random.Random(seed)
    least_on_gpu, least_on_host = 10 ** rng.uniform(1, 3), 10 ** rng.uniform(1.3, 2.5)
    costs = [(least_on_gpu * 1.1**n, least_on_host * rng.uniform(1, 2.5)) for n in range(5)]
    found = made_up.time(*costs)
    assert min(found) == found[0]


@pytest.mark.parametrize(
    ("costs", "looped"),
    [
        ([(30, 70), (200, 70), (9000, 70)], [30, 200]),
        ([(300, 70), (400, 70)], []),
        ([(30, 70)], []),
    ],
    ids=["one far behind", "none is short", "no contest"],
)
def test_only_those_that_need_a_loop_get_one(made_up, costs, looped):
    made_up.time(*costs)
    assert made_up.looped == looped
