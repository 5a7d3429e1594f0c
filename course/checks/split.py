"""Stage 11: the prefill/decode split. Each engine is tried alone, and then both with a slow link between them."""

import pickle
from collections import deque
from typing import Any

from course.checks.expect import (
    MIXED,
    D,
    G,
    expect,
    expect_all_free,
    expect_blocks_accounted_for,
    expect_close,
    expect_equal,
    guarded,
    prompt,
    randn,
    sampled_answer,
    tiny,
)


class Link(deque[Any]):
    """The messages that are on their way from one engine. They are copies, as between processes."""

    def __init__(self, *kinds: str) -> None:
        super().__init__()
        self.kinds = kinds

    def __call__(self, message: Any) -> None:
        kind = type(message).__name__
        expect(kind in self.kinds, f"This engine sends only {' and '.join(self.kinds)} messages, but sent a {kind}.")
        self.append(pickle.loads(pickle.dumps(message)))


def prefill_engine(mine: Any, **options: int) -> Any:
    return guarded(mine.PrefillEngine(tiny(mine), send=Link("Offer", "Transfer"), **options))


def decode_engine(mine: Any, **options: int) -> Any:
    return guarded(mine.DecodeEngine(tiny(mine), send=Link("Pull"), **options))


def ids(sequences: Any) -> list[int]:
    return [seq.request_id for seq in sequences]


def split(mine: Any) -> None:
    prefill_side(mine)
    decode_side(mine)
    foreign_blocks(mine)
    preempted_first(mine)
    together(mine)


def prefill_side(mine: Any) -> None:
    engine = prefill_engine(mine, num_blocks=8, block_size=4, budget=13)
    engine.free_blocks.reverse()
    first, second, _, _ = (engine.add(prompt(length), most) for length, most in ((6, 5), (2, 5), (3, 1), (5, 5)))
    engine.step()
    scene = "In one step, requests 0 and 1 finish their prompts, 2 is done with its first token, and 3 is cut short.\n"
    hint = "Offer each that has its first token. One that is done counts too, since decode has all the answers."
    expect_equal(f"{scene}The requests offered", ids(offer.seq for offer in engine.send), [0, 1, 2], hint)
    hint = "An offered sequence leaves self.running, and waits in self.held unless it is done."
    expect_equal(f"{scene}The pair (running, held)", (ids(engine.running), list(engine.held)), ([3], [0, 1]), hint)
    hint = "Its keys and values stay in this pool until decode pulls them. Neither free it nor swap it out."
    expect_equal("The blocks of request 0, which is held,", first.blocks, [7, 6], hint)
    expect(engine.held == {0: first, 1: second}, "self.held must map each request_id to the sequence itself.")

    for seq, slots in (second, [20, 21]), (first, [28, 29, 30, 31, 24, 25]):
        engine.send.clear()
        wanted, blocks = engine.pool[:, :, slots], seq.blocks.copy()
        engine.send_kv(seq.request_id)
        got = [(type(message).__name__, getattr(message, "request_id", None)) for message in engine.send]
        expect_equal(f"What send_kv({seq.request_id}) sent", got, [("Transfer", seq.request_id)])
        hint = "Send the slots of positions 0 to num_computed - 1. The first token has no keys and values yet."
        expect_close(f"the Transfer's kv, for {len(slots)} computed tokens,", engine.send[0].kv, wanted, hint)
        expect(seq.request_id not in engine.held, "After send_kv, the sequence must be gone from self.held.")
        freed = set(blocks) <= set(engine.free_blocks) and not any(engine.ref_counts[block] for block in blocks)
        expect(freed, "After send_kv, the sequence's blocks must be free for the next prompt: call self.free.")


def arrival(mine: Any, request_id: int, length: int, max_tokens: int = 4) -> Any:
    """A sequence as prefill offers it."""
    seq = mine.Sequence([*prompt(length), 1], length, length + max_tokens, -1, num_computed=length)
    seq.request_id, seq.blocks = request_id, [70, 71] * (max_tokens > 1)
    return seq


def decode_side(mine: Any) -> None:
    engine = decode_engine(mine, num_blocks=5, block_size=4)
    a, _, c, _, _ = sequences = [arrival(mine, *row) for row in ((0, 4), (1, 3, 1), (2, 3), (3, 9), (4, 2))]
    for seq in sequences:
        engine.enqueue(seq)
    what = "After enqueue for requests 0 to 4, of which 1 is done, (offered, waiting)"
    hint = "One that is done must not be queued. The others join the back of self.offered."
    expect_equal(what, (ids(engine.offered), ids(engine.waiting)), ([0, 2, 3, 4], []), hint)
    expect(not engine.send and len(engine.free_blocks) == 5, "enqueue only queues. Blocks and messages are for pull.")

    engine.free_blocks.reverse()
    engine.pull()
    expect(
        not {70, 71} & {*a.blocks, *c.blocks},
        "Request 0 came with the blocks [70, 71], and after enqueue and pull it still has them.\n"
        "Those are numbers in prefill's pool, and mean nothing in this one.",
    )
    scene = "Requests 0, 2, 3 and 4 are offered, with 5, 4, 10 and 3 tokens, and 5 blocks of 4 are free.\nAfter pull, "
    hint = "Reserve blocks for all its tokens, the first generated one too, and no more, before you ask for its KV."
    expect_equal(f"{scene}the blocks of requests 0 and 2", [a.blocks, c.blocks], [[4, 3], [2]], hint)
    hint = "Request 3 does not fit, and 4 may not overtake it. Nobody runs before the keys and values have come."
    got = list(engine.incoming), ids(engine.offered), ids(engine.running)
    expect_equal(f"{scene}(incoming, offered, running)", got, ([0, 2], [3, 4], []), hint)
    expect_equal(f"{scene}the requests for which a Pull was sent", ids(engine.send), [0, 2])
    expect_equal(f"{scene}the number of free blocks", len(engine.free_blocks), 2, "Only those pulled take blocks.")
    hint = "Neither enqueue nor pull may change what prefill has computed. self.allocate does, so use self.grow."
    expect_equal(f"{scene}num_computed of request 0", a.num_computed, 4, hint)

    for seq, slots, incoming, running in (c, [8, 9, 10], [0], [2]), (a, [16, 17, 18, 19], [], [2, 0]):
        kv = randn(2, 2, len(slots), G, D)
        engine.receive_kv(seq.request_id, kv)
        hint = "Write them to the slots of positions 0 to num_computed - 1, in this engine's blocks."
        expect_close(f"the pool after receive_kv for the blocks {seq.blocks}", engine.pool[:, :, slots], kv, hint)
        what = f"After receive_kv for request {seq.request_id}, (incoming, running)"
        hint = "It has its blocks, so it goes straight from self.incoming to the back of self.running."
        expect_equal(what, (list(engine.incoming), ids(engine.running)), (incoming, running), hint)

    engine = decode_engine(mine, max_num_seqs=3)
    engine.running.append(arrival(mine, 9, 2))
    for request_id in range(4):
        engine.enqueue(arrival(mine, request_id, 2))
    engine.pull()
    engine.pull()
    what = "With max_num_seqs=3, one running and four offered, the requests for which two calls of pull sent a Pull"
    expect_equal(
        what, ids(engine.send), [0, 1], "The running and the incoming count together, and each is pulled once."
    )


def foreign_blocks(mine: Any) -> None:
    engine = decode_engine(mine, num_blocks=5, block_size=4)
    first, second = arrival(mine, 0, 4), arrival(mine, 1, 4)
    engine.enqueue(first)
    engine.pull()
    second.blocks = first.blocks.copy()
    engine.enqueue(second)
    when = f"Request 0 holds the blocks {first.blocks} here, and 1 comes with the same numbers from prefill's pool.\n"
    hint = "Forget those numbers, and do not free them: in this pool they are somebody else's blocks."
    expect_blocks_accounted_for(engine, [first], f"{when}After enqueue", hint)


def preempted_first(mine: Any) -> None:
    engine = decode_engine(mine, num_blocks=5, block_size=4)
    for request_id in 0, 1:
        engine.enqueue(arrival(mine, request_id, 7))
        engine.pull()
        engine.receive_kv(request_id, randn(2, 2, 7, G, D))
    for seq in engine.running:
        seq.tokens.append(1)  # Each now needs a third block, and only one is free.
    engine.send.clear()
    engine.enqueue(arrival(mine, 2, 2))
    engine.admit()
    what = "Request 1 was preempted and needs 3 blocks, the new request 2 needs 1, and 2 are free.\n(waiting, pulled)"
    hint = "An arrival must not overtake a preempted sequence, or a steady flow of arrivals would starve it."
    expect_equal(what, (ids(engine.waiting), ids(engine.send)), ([1], []), hint)


def together(mine: Any) -> None:
    """Both pools are too small for all requests, their blocks differ, and messages get through only now and then."""
    prefill = prefill_engine(mine, num_blocks=6, block_size=4, budget=6)
    decode = decode_engine(mine, num_blocks=8, block_size=3, max_num_seqs=3, num_draft_tokens=0)
    requests = [(*request, mine.SamplingParams(number % 2, seed=number)) for number, request in enumerate(MIXED)]
    for request in requests:
        prefill.add(*request)
    for turn in range(300):
        for engine, other, period in (prefill, decode, 2), (decode, prefill, 3):
            engine.step()
            while engine.send and turn % period == 0:
                other.receive(engine.send.popleft())
        expect_blocks_accounted_for(prefill, [*prefill.running, *prefill.held.values()], "On the prefill side")
        expect_blocks_accounted_for(decode, [*decode.running, *decode.incoming.values()], "On the decode side")
        if sum(seq.done for seq in decode.sequences) == len(requests):
            break
    what = "With both engines at work, the requests that were answered within 300 steps"
    expect_equal(what, ids(seq for seq in decode.sequences if seq.done), [0, 1, 2, 3, 4])
    for seq, request in zip(decode.sequences, requests, strict=True):
        hint = "Decode must go on exactly where prefill stopped, with the same seq.params."
        expect_equal(f"The output of request {seq.request_id}", seq.output, sampled_answer(mine, *request), hint)
    needed = sum(len(tokens) for tokens, _ in MIXED), sum(max_tokens - 1 for _, max_tokens in MIXED)
    got = tuple(sum(map(len, engine.model.passes)) for engine in (prefill, decode))
    expect_equal("The tokens computed by (prefill, decode)", got, needed, "Prefill has the prompts, decode the rest.")
    expect_all_free(prefill)
    expect_all_free(decode)
