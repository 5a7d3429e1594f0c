"""Turns one hand-over into orders for both replicas' ranks, whose layouts may differ."""

from collections.abc import Iterator
from functools import partial

from minidist.engine.dispatcher import Transfer
from minidist.engine.replica import Rank, Replica
from minidist.messages import Piece, ReceiveBlocks, SendBlocks
from minidist.model.sharding import Shard, overlap


def orders(
    transfer: Transfer, source: Replica, target: Replica, attempt: int
) -> Iterator[tuple[Rank, SendBlocks | ReceiveBlocks]]:
    """Each decode rank gets each of its (layer, head) pairs from exactly one prefill rank that holds it."""
    shard = partial(Shard, source.ranks[0].assignment.spec)
    outgoing: dict[Rank, list[Piece]] = {rank: [] for rank in source.ranks}
    for to, receiver in enumerate(target.ranks):
        wanted = shard(target.layout, to)
        pieces: dict[tuple[range, range], Piece] = {}
        for by, sender in enumerate(source.ranks):
            held = shard(source.layout, by)
            part = overlap(held.layers, wanted.layers), overlap(held.kv_heads, wanted.kv_heads)
            if all(part) and part not in pieces:  # Several ranks may hold copies of one head.
                pair = f"{source.index}.{by}-{target.index}.{to}"
                pieces[part] = Piece(pair, f"{pair}/{source.epoch}.{target.epoch}.{attempt}", *part)
                outgoing[sender].append(pieces[part])
        yield receiver, ReceiveBlocks(transfer.id, transfer.target_blocks, list(pieces.values()))
    for sender, sent in outgoing.items():
        yield sender, SendBlocks(transfer.source_blocks, sent)
