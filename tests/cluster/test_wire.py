"""What a worker decodes is the plan that the driver encoded, whichever fields a plan has."""

import pickle
from array import array
from collections import namedtuple

from minidist import SamplingParams
from minidist.cluster.wire import SENT_ONCE, PlanDecoder, PlanEncoder
from minidist.common.plans import Chunk, Extras, Sampling, StepPlan

# As if somebody had added a field to each type, and had never heard of the wire.
NewChunk = namedtuple("NewChunk", [*Chunk._fields, "added"])
NewSampling = namedtuple("NewSampling", [*Sampling._fields, "added"])
NewExtras = namedtuple("NewExtras", [*Extras._fields, "added"])
PARAMS = SamplingParams(presence_penalty=1)  # It reads the history.


def at_step(step):
    """Every field differs from step to step, but for those that cannot."""

    def filled(kind, **fixed):
        return kind(**{name: f"{name} at {step}" for name in kind._fields} | fixed)

    sampling = filled(NewSampling, params=PARAMS, prompt_ids=array("i", [5, 6]), output_ids=array("i", range(step)))
    extras = filled(NewExtras, hooks={"steer": "a long vector"})
    tables = [list(range(step + 1)), [9 - step]]  # One grows, and one changes, as after a swap.
    return StepPlan([], [filled(NewChunk, seq_id=7, tables=tables, sampling=sampling, extras=extras)])


def test_a_new_field_that_changes_with_every_step_reaches_the_workers():
    encoder, decoder = PlanEncoder(1), PlanDecoder(1)
    for step in range(4):
        sent = pickle.dumps(encoder.encode(at_step(step)))
        assert decoder.decode(pickle.loads(sent)) == at_step(step)
        assert (b"a long vector" in sent) == (b"presence_penalty" in sent) == (step == 0)


def test_what_is_named_as_sent_once_exists():
    assert set(SENT_ONCE["sampling"]) < set(Sampling._fields) and set(SENT_ONCE["extras"]) < set(Extras._fields)


def test_a_chunk_that_does_not_sample_leaves_what_both_ends_remember_alone():
    encoder, decoder = PlanEncoder(1), PlanDecoder(1)
    for plan in (at_step(0), StepPlan([], [Chunk([1, 2], 0, [[3], [4]], seq_id=7)]), at_step(1)):
        assert decoder.decode(encoder.encode(plan)) == plan
