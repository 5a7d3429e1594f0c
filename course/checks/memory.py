"""Stages 4 to 7: pages, chunks, shared prefixes and swap."""

from typing import Any

from course import solution
from course.checks.expect import (
    MIXED,
    expect,
    expect_close,
    expect_equal,
    expect_list,
    guarded,
    logits_for,
    prompt,
    qkv,
    serve,
    sizes,
    tiny,
)


def pages(mine: Any) -> None:
    engine = mine.PagedEngine(tiny(mine), num_blocks=4, block_size=4)
    seq = engine.add(prompt(9), 1)
    cases = [(4, True, [0]), (5, True, [0, 1]), (8, True, [0, 1]), (3, True, [0, 1]), (17, False, [0, 1])]
    for num_tokens, fits, blocks in [*cases, (16, True, [0, 1, 2, 3])]:
        what = f"With 4 blocks of 4 and seq.blocks = {seq.blocks}, after grow(seq, {num_tokens}), (result, seq.blocks)"
        expect_equal(what, (engine.grow(seq, num_tokens), seq.blocks), (fits, blocks))
        expect_equal("After that, free_blocks", engine.free_blocks, list(range(len(blocks), 4)))
    other = mine.PagedEngine(tiny(mine))
    other.take_block, newcomer = lambda: 77, other.add([1], 1)
    other.grow(newcomer, 1)
    expect(newcomer.blocks == [77], "grow must get its blocks from self.take_block(), which stage 6 replaces.")

    seq.blocks = [2, 0, 3]
    what = "With blocks of 4 and seq.blocks = [2, 0, 3], slots(seq, 2, 9)"
    hint = "Position 2 is in the table's entry 0, which is block 2, at offset 2. So its slot is 2 * 4 + 2."
    expect_equal(what, engine.slots(seq, 2, 9), [10, 11, 0, 1, 2, 3, 12], hint)

    q, k, v = qkv(9)
    slots, wanted = [8, 9, 10, 11, 0, 1, 2, 3, 12], solution.attention(q, k, v, 0)
    for start, end in (0, 6), (6, 7), (7, 9):
        got = engine.attend(mine.Chunk(seq, start, seq.tokens[start:end]), 1, q[start:end], k[start:end], v[start:end])
        call = f"attend(layer=1) for positions {start} to {end - 1}"
        hint = "Assign in one go, as pool[layer, 0, slots] = k. Reading pool[layer, 0, slots] makes a copy."
        expect_close(f"the pool's keys after {call}", engine.pool[1, 0, slots[:end]], k[:end], hint)
        expect_close(f"the pool's values after {call}", engine.pool[1, 1, slots[:end]], v[:end], hint)
        hint = "Read the slots of every position from 0 to chunk.end - 1, and pass chunk.start on."
        expect_close(f"the result of {call}", got, wanted[start:end], hint)
    engine = mine.PagedEngine(tiny(mine), max_num_seqs=2, num_blocks=10, block_size=4)
    serve(engine, MIXED, "Blocks are used again here. A sequence must read only the slots that it wrote.")


def chunked_prefill(mine: Any) -> None:
    for budget, wanted in (8, [3, 5]), (3, [3]), (2, [2]), (20, [3, 10, 2]):
        engine = mine.ChunkedEngine(tiny(mine), budget=budget)
        _, seq, _ = (engine.add(list(range(length)), 4) for length in (3, 10, 2))
        engine.admit()
        chunks = expect_list("schedule", engine.schedule(), "Chunks")
        what = f"For prompts of 3, 10 and 2 tokens and a budget of {budget}, the list of chunk sizes"
        expect_equal(what, sizes([chunks])[0], wanted, "The budget is for the whole step, and no chunk is empty.")
        expect_equal("After schedule, self.budget", engine.budget, budget, "The next step needs all of it again.")

    for start, end, length in (0, 4, 10), (4, 9, 10), (9, 10, 11):
        engine.update(mine.Chunk(seq, start, seq.tokens[start:end]), logits_for(*[7] * (end - start)))
        what = f"After update for positions {start} to {end - 1} of a 10-token prompt, (len(tokens), num_computed)"
        hint = "Every chunk advances num_computed. Only the chunk that reaches the last token gives a new one."
        expect_equal(what, (len(seq.tokens), seq.num_computed), (length, end), hint)
    engine.update(mine.Chunk(seq, 0, seq.tokens[:10]), logits_for(*[7] * 10))
    what = "When a sequence of 10 + 1 tokens is computed again, after update for positions 0 to 9, len(tokens)"
    hint = "Compare with the length of seq.tokens, not of the prompt. In stage 7 a sequence may recompute its output."
    expect_equal(what, len(seq.tokens), 11, hint)

    requests = [(prompt(3), 4), (prompt(16), 2), (prompt(2), 2)]
    steps = serve(mine.ChunkedEngine(tiny(mine), budget=8), requests, "A chunk begins at seq.num_computed.")
    expect_equal("The chunk sizes of each step", sizes(steps), [[3, 5], [1, 7], [1, 4, 2], [1, 1, 1]])
    serve(mine.ChunkedEngine(tiny(mine), budget=3, block_size=4), MIXED, "A chunk begins at seq.num_computed.")


def prefix_caching(mine: Any) -> None:
    def fresh(num_blocks: int = 6) -> Any:
        return mine.PrefixEngine(tiny(mine), num_blocks=num_blocks, block_size=2)

    keys = fresh().block_keys
    counts = [len(keys(list(range(length)))) for length in (1, 2, 3, 4)]
    expect_equal("With blocks of 2, the number of keys for 1, 2, 3 and 4 tokens", counts, [0, 1, 1, 2])
    expect(keys([1, 2, 3, 4])[0] == keys([1, 2, 5, 6])[0], "[1, 2, 3, 4] and [1, 2, 5, 6] need the same first key.")
    expect(keys([1, 2, 3, 4])[1] != keys([1, 2, 3, 6])[1], "[1, 2, 3, 4] and [1, 2, 3, 6] need different second keys.")
    expect(
        keys([1, 2, 3, 4, 5, 6])[2] != keys([9, 2, 3, 4, 5, 6])[2],
        "[1, 2, 3, 4, 5, 6] and [9, 2, 3, 4, 5, 6] got the same third key. But a token's keys and values depend on\n"
        "every token before it, so a block's key must too.",
    )
    for one, other in ([1, 2], [2, 1]), ([1, 23], [12, 3]), ([1, 2, 3, 4], [3, 4, 1, 2]):
        expect(
            keys(one)[-1] != keys(other)[-1],
            f"{one} and {other} got the same last key, so one request would read the other's keys and values.\n"
            "Give digest the tokens as the list that they are, beside the key before them.",
        )

    engine = fresh(3)
    engine.block_of, engine.key_of = {"old": 0}, {0: "old"}
    what = "After take_block, when the first free block has the key 'old', (result, ref_counts[0], block_of, key_of)"
    expect_equal(what, (engine.take_block(), engine.ref_counts[0], engine.block_of, engine.key_of), (0, 1, {}, {}))
    expect_equal("The next take_block, of a block with no key,", engine.take_block(), 1)
    engine.ref_counts[0], engine.block_of, engine.key_of = 2, {"new": 0}, {0: "new"}
    for holders, free in (2, [2]), (1, [2, 0]):
        engine.release_block(0)
        what = f"After release_block(0) with {holders} holding it, (ref_counts[0], free_blocks, block_of)"
        expect_equal(what, (engine.ref_counts[0], engine.free_blocks, engine.block_of), (holders - 1, free, {"new": 0}))

    engine = fresh()
    first, equal = engine.add([1, 2, 3, 4, 5], 1), engine.add([1, 2, 3, 4, 5], 1)
    for seq, num_computed, published in (first, 3, [0]), (first, 5, [0, 1]), (equal, 5, [0, 1]):
        engine.grow(seq, 5)
        seq.num_computed = num_computed
        engine.publish(seq)
        what = f"After publish, with blocks {seq.blocks} of 2 and {num_computed} tokens computed, the blocks in key_of"
        hint = "A block must be full of computed tokens, and a key that has a block already keeps it."
        expect_equal(what, sorted(engine.key_of), published, hint)
        expect_equal("After that, block_of", engine.block_of, dict(zip(keys(seq.tokens), published, strict=False)))
    engine.free(equal)

    def allocates(tokens: list[int], wanted: tuple[bool, list[int], int], hint: str) -> Any:
        seq = engine.add(tokens, 1)
        what = (
            f"Block 0 has [1, 2], block 1 has [3, 4], and free_blocks is {engine.free_blocks}.\n"
            f"After allocate for {tokens}, (result, seq.blocks, seq.num_computed)"
        )
        expect_equal(what, (engine.allocate(seq), seq.blocks, seq.num_computed), wanted, hint)
        return seq

    second = allocates([1, 2, 3, 4, 9], (True, [0, 1, 5], 4), "Reuse the two blocks, and grow one more.")
    expect_equal("With two sequences holding block 0, ref_counts[0]", engine.ref_counts[0], 2)
    third = allocates([1, 2, 3, 4], (True, [0, 4], 2), "Leave the last token to compute: look up seq.tokens[:-1].")
    allocates([1, 2, 7, 7, 7], (False, [], 0), "It does not fit, so it must be left as it came.")
    expect_equal("After that refusal, ref_counts[0]", engine.ref_counts[0], 3, "It must give back what it reused.")
    for seq in first, second, third:
        engine.free(seq)
    allocates([1, 2, 3, 4, 8], (True, [0, 1, 3], 4), "A free block that still has its key can be reused.")
    expect_equal("After that, free_blocks", engine.free_blocks, [2, 5, 4], "A reused block is no longer free.")
    del engine.block_of[engine.key_of.pop(0)]
    seq = engine.add([1, 2, 3, 4, 8], 1)
    engine.allocate(seq)
    what = "With a prompt's second block cached but not its first, num_computed after allocate"
    expect_equal(what, seq.num_computed, 0, "Stop at the first key that is missing.")
    engine = fresh()
    seq = engine.add([1, 2], 9)
    seq.tokens += [3, 4, 5]
    engine.allocate(seq)
    what = "For a sequence with 2 tokens of prompt and 3 of output, with blocks of 2, seq.blocks after allocate"
    expect_equal(what, seq.blocks, [0, 1, 2], "Grow it to hold all of seq.tokens. In stage 7 one comes back like this.")

    engine = mine.PrefixEngine(tiny(mine), max_num_seqs=2, num_blocks=14, block_size=4, budget=7)
    requests = [(prompt(12, seed=seed % 3) + prompt(seed % 4, seed), 5) for seed in (0, 3, 6, 1, 2, 4, 9, 12, 12)]
    serve(engine, requests, "Blocks are shared and evicted here. Was one overwritten while it had a holder or a key?")


def swap(mine: Any) -> None:
    def crowded(*lengths: int, num_blocks: int, swap: bool = True) -> tuple[Any, list[Any]]:
        """An engine after its first step."""
        engine = guarded(mine.SwappingEngine(tiny(mine), num_blocks=num_blocks, block_size=4, swap=swap))
        sequences = [engine.add(prompt(length, seed), 4 * num_blocks - length) for seed, length in enumerate(lengths)]
        engine.admit = lambda: mine.BatchingEngine.admit(engine)
        engine.step()
        return engine, sequences

    engine, (seq,) = crowded(5, num_blocks=4)
    engine.step()
    before = engine.pool[:, :, :6].clone()
    engine.swap_out(seq)
    engine.pool.zero_()
    hint = "Save the slots of positions 0 to num_computed - 1, as a copy: a plain slice changes with the pool."
    expect_close("seq.saved_kv, for 6 computed tokens of 7,", seq.saved_kv, before, hint)
    expect_equal("After swap_out, (seq.blocks, seq.num_computed)", (seq.blocks, seq.num_computed), ([], 6))
    engine.free_blocks = [3]
    got = engine.swap_in(seq, seq.saved_kv), seq.blocks, seq.saved_kv is not None
    expect_equal("After swap_in with too few free blocks, (result, blocks, saved_kv is kept)", got, (False, [], True))
    engine.free_blocks = [3, 1]
    got = engine.swap_in(seq, seq.saved_kv), seq.blocks, seq.saved_kv is not None
    expect_equal("After swap_in with room, (result, blocks, saved_kv is kept)", got, (True, [3, 1], False))
    expect_close("the pool after swap_in", engine.pool[:, :, [12, 13, 14, 15, 4, 5]], before, "Write to the new slots.")
    expect_equal("After swap_in, seq.num_computed", seq.num_computed, 6, "What was copied back is still computed.")

    for length, free, wanted in (4, [2], (False, [])), (4, [2, 0], (True, [2, 0])), (3, [2, 0], (True, [2])):
        engine, (seq,) = crowded(length, num_blocks=4)
        engine.swap_out(seq)
        engine.free_blocks = free.copy()
        what = (
            f"A sequence has {length + 1} tokens, of which {length} are computed. The free blocks are {free}, of 4 "
            "slots each.\nAfter swap_in, (result, seq.blocks)"
        )
        hint = "Get blocks for exactly len(seq.tokens). The newest token has no KV yet, but needs a slot in this step."
        expect_equal(what, (engine.swap_in(seq, seq.saved_kv), seq.blocks), wanted, hint)

    for swapping in True, False:
        engine, (a, b, c) = crowded(3, 3, 3, num_blocks=2, swap=swapping)
        engine.preempt(b)
        expect(engine.running == [a], "preempt must take the sequence out of self.running.")
        expect(engine.waiting == [b, c], "A preempted sequence goes to the front of self.waiting, before newer ones.")
        what = f"After preempt with swap={swapping}, (blocks, num_computed, it has saved_kv)"
        expect_equal(what, (b.blocks, b.num_computed, b.saved_kv is not None), ([], 3 * swapping, swapping))

    engine, (a, b, c) = crowded(4, 4, 1, num_blocks=3)
    engine.preempt(c)
    engine.preempt(b)
    expect(engine.waiting == [b, c], "Of two preempted sequences, the older must wait in front of the newer.")

    for lengths, blocks in ((4, 3, 3), [2, 1, 0]), ((3, 3, 4), [1, 1, 0]), ((4, 4, 4), [2, 0, 0]):
        engine, sequences = crowded(*lengths, num_blocks=3)
        engine.grow_running()
        what = (
            f"Three sequences hold one block of 4 each, none is free, and they now have {[n + 1 for n in lengths]} "
            "tokens.\nAfter grow_running, the number of blocks that each holds"
        )
        hint = "The newest yields, and one that was preempted must not grow."
        expect_equal(what, [len(seq.blocks) for seq in sequences], blocks, hint)
        expect(engine.running + engine.waiting == sequences, "Running and then waiting must stay in order of age.")

    requests = [(prompt(length), 14) for length in (5, 6, 7, 3)]
    for swapping in False, True:
        engine = mine.SwappingEngine(tiny(mine), num_blocks=7, block_size=4, budget=6, swap=swapping)
        steps = serve(engine, requests, f"This is with swap={swapping}, in a pool that is too small for all four.")
    needed = sum(len(tokens) + max_tokens - 1 for tokens, max_tokens in requests)
    expect_equal("With swap, the number of tokens computed", sum(map(sum, sizes(steps))), needed, "None is done twice.")
