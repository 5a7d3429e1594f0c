"""The driver's guards, one by one. The ranks are scripted and the clock is ours, so that each race can be staged."""

from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest

from minidist.cluster import cluster as module
from minidist.cluster.cluster import Cluster, Received
from minidist.cluster.handshake import Dismiss, Join
from minidist.cluster.wire import Failure
from minidist.common import plans
from minidist.common.errors import EngineError, InvalidArgument
from minidist.common.options import EngineOptions
from minidist.platform.heartbeat import Heartbeat

READY = plans.Ready(16, [plans.PoolSize(None, 8, 0)], "cpu", "float32", weights_digest=1)
STEP = plans.StepPlan([], [plans.Chunk([1], 0, [[0]])])
TIMEOUT = 5


class Link:
    def __init__(self, host="a"):
        self.peer_host, self.sent, self.closed = host, [], False
        self.send = self.sent.append

    def close(self):
        self.closed = True


class Stage:
    """A cluster that workers join. Those in `beating` send heartbeats."""

    def __init__(self, monkeypatch, **options):
        self.now, self.posted, self.events, self.beating, self.has_requests = 0.0, [], [], {}, False
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(module, "Listener", lambda *_: Link())
        monkeypatch.setattr(module, "Link", Link)
        options = EngineOptions(listen="127.0.0.1:1", step_timeout=TIMEOUT, join_timeout=20, **options)
        self.cluster = Cluster(plans.Assignment("", None, options), None, self)
        self.replicas = self.cluster._replicas

    def take(self):
        posted, self.posted = self.posted, []
        return posted

    def hear(self, link, message):
        self.posted.append(Received(link, message))
        self.run(0)

    def run(self, seconds):
        for tick in range(int(seconds * 4) + 1):
            self.now += 0.25 * bool(tick)
            self.posted += [Received(link, beat) for link, beat in self.beating.items() if not link.closed]
            self.events += self.cluster.wait(self.has_requests)

    def add_host(self, host="a"):
        self.hear(supervisor := Link(host), Join(None, 1))
        return supervisor

    def connect(self, replica):
        for rank in self.replicas[replica].ranks:
            self.hear(link := Link(), Join(rank.ticket, 100))
            self.beating[link] = Heartbeat()
        return self.links(replica)

    def bring_up(self, replica, ready=READY):
        for link in self.connect(replica):
            self.hear(link, ready)

    def links(self, replica):
        return [rank.link for rank in self.replicas[replica].ranks]

    def serve(self):
        self.supervisors = [self.add_host() for _ in range(self.cluster._size)]
        self.run(1)
        for replica in self.replicas:
            self.bring_up(replica.index)
        self.cluster.serving, self.events = True, []
        return self

    def update(self):
        self.cluster.update_weights(plans.UpdateWeights(("new",), done := Future()))
        self.run(0)
        return done

    def causes(self):
        return [event.cause for event in self.events if isinstance(event, plans.ReplicaDown)]


@pytest.fixture
def stage(monkeypatch):
    return lambda **options: Stage(monkeypatch, **options)


def test_start_up_waits_for_all_workers_and_a_moment_more_and_names_those_missing(stage):
    world = stage(tensor_parallel_size=2)
    world.add_host()
    with pytest.raises(EngineError, match=r"1 more of 2 workers to join \(so far: 1 on a\)"):
        world.run(21)
    world = stage(tensor_parallel_size=2)
    world.add_host("a"), world.add_host("b")
    world.run(0.5)
    world.add_host("b")
    world.run(1)
    assert [(rank.host, rank.assignment.local_rank) for rank in world.replicas[0].ranks] == [("b", 0), ("b", 1)]
    first, second = world.connect(0)
    world.hear(first, READY)
    world.run(25)  # Once its workers have joined, join_timeout is past caring.
    assert not world.events
    world.hear(second, READY)
    assert [type(event) for event in world.events] == [plans.ReplicaUp]


@pytest.mark.parametrize(
    ("message", "error", "cause"),
    [
        (READY._replace(dtype="bfloat16"), InvalidArgument, "runs as 'cpu bfloat16"),
        (READY._replace(block_size=64), InvalidArgument, "runs as"),
        (READY._replace(weights_digest=2), InvalidArgument, "other weights"),
        (Failure("too large", bad_argument=True), InvalidArgument, "too large"),
        (plans.PieceDone(0, "refused"), EngineError, "KV transfer failed.*refused"),
        (None, EngineError, "died"),
    ],
)
def test_any_fault_before_serving_is_final(stage, message, error, cause):
    world = stage(data_parallel_size=2)
    world.add_host(), world.add_host()
    world.run(1)
    world.bring_up(0)
    with pytest.raises(error, match=cause):
        world.hear(world.connect(1)[0], message)


def test_a_failed_replica_gets_no_orders_and_its_old_ranks_no_hearing(stage):
    world = stage(tensor_parallel_size=2).serve()
    (dead, other), ticket = world.links(0), world.replicas[0].ranks[0].ticket
    world.hear(dead, plans.PieceDone(3, "dropped"))  # While serving, that is only the loop's concern.
    world.hear(dead, None)
    world.cluster.send(0, STEP)
    world.hear(other, plans.StepDone(0, []))
    world.hear(late := Link(), Join(ticket, 7))
    assert other.closed and late.closed and not late.sent
    assert [type(event) for event in world.events] == [plans.PieceDone, plans.ReplicaDown]
    assignment = world.connect(0)[0].sent[0]
    assert (assignment.group, assignment.device_blocks) == ("0/2", [8])


def test_three_failed_restarts_end_the_engine_and_each_waits_longer(stage):
    world = stage().serve()
    world.hear(world.links(0)[0], None)
    world.hear(world.connect(0)[0], None)
    world.run(0.5)
    world.bring_up(0)  # That wipes the slate.
    world.hear(world.links(0)[0], None)
    for pause in (0.5, 1):
        world.hear(world.connect(0)[0], None)
        world.run(pause - 0.25)
        assert not world.replicas[0].ranks
        world.run(0.25)
    with pytest.raises(EngineError, match="3 times in a row"):
        world.hear(world.connect(0)[0], None)
    assert len(world.causes()) == 2


def test_a_lost_host_ends_the_engine_only_once_requests_have_waited_for_it(stage):
    world = stage().serve()
    world.hear(world.supervisors[0], None)
    world.run(3 * TIMEOUT)
    world.has_requests = True
    world.run(TIMEOUT - 1)
    with pytest.raises(EngineError, match=r"lost its link.*no worker has joined"):
        world.run(2)


def test_silence_and_stalls_are_found_but_idling_slow_steps_and_a_suspended_driver_are_no_fault(stage):
    world = stage(tensor_parallel_size=2).serve()
    first, second = world.links(0)
    world.cluster.send(0, plans.StepPlan([], []))  # Copies alone get no answer.
    world.run(2 * TIMEOUT)
    world.cluster.send(0, STEP)
    world.now += 100
    for progress in range(1, 4):
        world.beating[first] = Heartbeat(progress)
        world.run(TIMEOUT - 1)
    world.hear(first, plans.StepDone(0, []))
    world.run(2 * TIMEOUT)
    assert not world.causes()

    world.cluster.send(0, STEP)
    world.beating |= {first: Heartbeat(3), second: Heartbeat(0, waiting=True)}
    world.run(TIMEOUT + 1)
    world.bring_up(0)
    del world.beating[world.links(0)[1]]
    world.run(TIMEOUT + 1)
    stuck, silent = world.causes()
    assert stuck.startswith("rank 0") and "stuck" in stuck and silent.startswith("rank 1") and "silent" in silent


@pytest.mark.parametrize(("waiting", "limit"), [(False, 600), (True, 30)])
def test_a_rank_that_loads_gets_long_but_not_if_all_wait_for_each_other(stage, waiting, limit):
    world = stage().serve()
    world.hear(world.links(0)[0], None)
    (link,) = world.connect(0)
    world.run(20)
    world.beating[link] = Heartbeat(waiting=waiting, progress=not waiting)
    world.run(limit - 1)
    assert not link.closed
    world.run(2)
    assert link.closed


def test_an_update_switches_only_once_every_rank_has_loaded_and_a_later_restart_gets_it(stage):
    world = stage(data_parallel_size=2).serve()
    done, (first,), (second,) = world.update(), world.links(0), world.links(1)
    world.hear(first, plans.WeightsLoaded(None))
    assert first.sent[-1] == plans.LoadWeights(("new",))
    world.hear(second, plans.WeightsLoaded(None))
    assert first.sent[1:] == second.sent[1:] == [plans.LoadWeights(("new",)), plans.SwitchWeights(to_new=True)]
    world.hear(first, READY._replace(weights_digest=2))
    assert not done.done()
    world.hear(second, None)  # Too late to undo it.
    assert done.result(0) is None and len(world.causes()) == 1
    assert world.connect(1)[0].sent[0].updates == ("new",)


@pytest.mark.parametrize("message", [plans.WeightsLoaded("a wrong shape"), None])
def test_one_rank_s_refusal_or_death_keeps_the_old_weights_on_all(stage, message):
    world = stage(data_parallel_size=2).serve()
    done, (first,), (second,) = world.update(), world.links(0), world.links(1)
    world.hear(second, message)
    assert first.sent[-1] == plans.SwitchWeights(to_new=False)
    for link in (first, second):
        world.hear(link, plans.WeightsLoaded(None))
        world.hear(link, READY)
    assert ("a wrong shape" if message else "died") in done.result(0)
    assert len(world.causes()) == (message is None) and world.cluster._base.updates == ()


def test_an_update_waits_for_a_restart_and_survives_its_failure_but_not_for_a_lost_host(stage):
    world = stage(data_parallel_size=2).serve()
    world.hear(world.links(1)[0], None)
    done = world.update()
    world.hear(world.connect(1)[0], None)
    world.run(2 * TIMEOUT)
    assert not done.done() and len(world.links(0)[0].sent) == 1
    world.hear(world.supervisors[1], None)
    world.run(TIMEOUT - 1)
    assert not done.done()
    world.run(2)
    assert "no worker has joined" in done.result(0)
    assert len(world.links(0)[0].sent) == 1 and world.replicas[0].state == "up"


def test_an_update_goes_on_without_a_replica_that_was_given_up(stage):
    world = stage(data_parallel_size=2).serve()
    world.hear(world.links(1)[0], None)
    for _ in range(3):
        world.hear(world.connect(1)[0], None)
        world.run(2)
    done, (link,) = world.update(), world.links(0)
    world.hear(link, plans.WeightsLoaded(None))
    world.hear(link, READY)
    assert done.result(0) is None


def test_a_worker_that_exits_before_it_connects_is_found_at_once(stage, monkeypatch):
    world = stage().serve()
    world.hear(world.links(0)[0], None)
    monkeypatch.setattr(world.replicas[0].ranks[0].slot, "exit_cause", lambda: "exited with status 1")
    world.run(0)
    assert world.replicas[0].last_failure.endswith("exited with status 1")


def test_only_replicas_that_decode_load_the_draft_model_and_closing_dismisses_every_host(stage):
    world = stage(prefill="tp=1", decode="tp=1")
    world.cluster._base = replace(world.cluster._base, draft="a draft model")
    world.serve()
    assert [world.links(replica)[0].sent[0].draft for replica in (0, 1)] == [None, "a draft model"]
    world.cluster.close()
    assert [supervisor.sent[-1] for supervisor in world.supervisors] == [Dismiss(), Dismiss()]
