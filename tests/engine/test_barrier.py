"""An update is a barrier: requests before it get only the old weights, and those after it only the new."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.chaos import begin_update
from tests.processes import wait_until
from tests.tiny import assert_idle, assert_matches, greedy, make_model, prompts

LAYOUTS = [{"data_parallel_size": 2}, {"prefill": "tp=1", "decode": "tp=1"}]
(PROMPT,) = prompts(40)  # Longer than two blocks, so that a cache that outlived its weights would show.


def submitted(llm, max_tokens=8, prompt=PROMPT):
    request = llm.prepare(prompt, greedy(max_tokens))
    llm.submit([request])
    return request


def test_a_request_behind_the_barrier_counts_as_waiting_and_can_be_aborted_at_once(start, model):
    new = make_model(seed=1)
    with start() as llm:
        llm._engine.raise_barrier()
        aborted, kept = submitted(llm), submitted(llm)
        llm.abort([aborted])
        assert aborted.result().outputs[0].finish_reason == "abort"
        assert llm.stats().waiting == 1 and not kept.wait(0.3)
        llm._engine.lift_barrier()
        assert_matches(model, [kept.result()])
        assert "state=<State.FINISHED" in repr(kept.sequences[0])

        with ThreadPoolExecutor(1) as thread:
            before = submitted(llm, 200)
            updated = begin_update(llm, new.state_dict(), thread)
            after = submitted(llm)
            assert updated.result() and before.done
        assert_matches(model, [before.result()])
        assert_matches(new, [after.result()])


def test_an_update_that_cannot_be_queued_leaves_no_barrier(start, model):
    with start() as llm:
        llm._weight_updates._thread.shutdown()  # As Python does when the main thread ends before a trainer's.
        with pytest.raises(RuntimeError, match="shutdown"):
            llm.update_weights(model)
        assert submitted(llm).wait(30)


@pytest.mark.processes
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_requests_after_an_update_wait_for_it_while_a_replica_is_down(start, layout):
    new = make_model(seed=1)
    with start(**layout) as llm, ThreadPoolExecutor(1) as thread:
        llm.generate([PROMPT], greedy())
        psutil.Process(llm.stats().workers[-1].pid).kill()
        wait_until(lambda: llm.stats().restarts)
        updated = begin_update(llm, new.state_dict(), thread)
        results = [submitted(llm).result() for _ in range(3)]
        assert updated.result()
        assert_matches(new, results)


@pytest.mark.processes
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_updates_requests_and_kills_in_random_order_give_each_request_the_right_weights(start, layout):
    rng, models = random.Random(0), [make_model()]
    history = []  # Requests, and the outcomes of updates, in the order in which they were asked for.
    with start(**layout) as llm, ThreadPoolExecutor(8) as threads:
        size, num_kills = len(llm.stats().workers), 0
        for action in rng.sample(["request"] * 30 + ["update"] * 8 + ["kill"] * 6, 44):
            if action == "request":
                history.append(submitted(llm, rng.randint(2, 30), PROMPT[: rng.randint(10, 40)]))
            elif action == "update":
                models.append(make_model(seed=len(models)))
                history.append(begin_update(llm, models[-1].state_dict(), threads))
            else:  # A request that meets three crashes in a row is given up, so each kill waits for the last restart.
                wait_until(lambda n=num_kills: (now := llm.stats()).restarts == n and len(now.workers) == size)
                psutil.Process(rng.choice(llm.stats().workers).pid).kill()
                num_kills += 1
            time.sleep(rng.choice([0, 0, 0.02, 0.1]))

        in_force, num_updates, seen = 0, 0, set()
        for entry in history:
            if isinstance(outcome := entry.result(), bool):
                num_updates += 1
                in_force = num_updates if outcome else in_force
            else:
                assert_matches(models[in_force], [outcome])
                seen.add(in_force)
        assert len(seen) >= 3
        assert_idle(llm.stats())
