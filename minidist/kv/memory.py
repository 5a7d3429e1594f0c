"""Sizes a rank's pools, and refuses what cannot fit while the reason is still easy to state."""

import math
import sys
import traceback
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from minidist.common.errors import InvalidArgument
from minidist.common.options import format_size, parse_size
from minidist.common.plans import Assignment
from minidist.common.spec import CacheKind
from minidist.kv.pool import BATCH_BYTES
from minidist.ops.attention.gathering import GATHER_BYTES
from minidist.platform.devices import release_cached_memory
from minidist.platform.host import host_memory

DEFAULT_DEVICE_POOL_ON_CPU = 4 * 2**30
DEFAULT_HOST_POOL = 2 * 2**30
MOST_ROWS = 2**31 - 1  # Attention indexes a layer's cache with 32 bits.
ORDINARY_TOKENS = 1024  # The length of sequence by which the groups' shares are balanced.


@dataclass
class MemoryBudget:
    """For a rank in the host's memory, as on a CPU, where a pool takes no memory until it is used."""

    assignment: Assignment
    device: torch.device
    block_size: int
    block_bytes: list[int]  # In each cache group.
    draft_block_bytes: int = field(default=0, init=False)  # A draft model has as many blocks as the first group.

    def device_blocks(self) -> list[int]:
        """Of each group. Call it once the model is loaded and has run its largest steps."""
        options, kinds = self.assignment.options, self.assignment.spec.cache_groups
        default, room = self.pool_bytes()
        prices = [self.block_bytes[0] + self.draft_block_bytes, *self.block_bytes[1:]]
        if self.assignment.device_blocks:
            blocks = list(self.assignment.device_blocks)
        elif options.num_device_blocks is not None:
            blocks = self._divide_blocks(options.num_device_blocks, self._context_blocks)
        elif options.kv_cache_size is not None:
            blocks = self._divide(self._asked("kv_cache_size", room), prices, self._context_blocks)
        else:
            blocks = self._divide(default, prices, self._context_blocks, options.max_num_seqs * self._context_blocks)
        if not blocks[0]:
            least = _cost(self._sizes(1, self._context_blocks), prices)
            what = "one block and one sequence's recurrent state take" if kinds[-1].recurrent else "one block takes"
            advice = self.describe() if options.kv_cache_size is None else "Raise kv_cache_size to that, or more."
            raise InvalidArgument(f"The KV cache is too small: {what} {least:,} bytes ({format_size(least)}). {advice}")
        self._check_room("num_device_blocks", _cost(blocks, prices), room)
        for kind, count, price in zip(kinds, blocks, prices, strict=True):
            most = MOST_ROWS // (2 * kind.kv_heads * max(kind.head_dim, self.block_size)) - 1
            if count > most and price and not kind.recurrent:
                raise InvalidArgument(f"A pool of {count:,} blocks is past the limit of {most:,}. Lower its size.")
        return blocks

    def host_blocks(self) -> list[int]:
        options, (available, total) = self.assignment.options, self._host_share()
        if options.num_cpu_blocks is not None:
            blocks = self._divide_blocks(options.num_cpu_blocks, 0)
            self._check_room("num_cpu_blocks", _cost(blocks, self.block_bytes), total)
            return blocks
        size = (
            min(DEFAULT_HOST_POOL, available // 4) if options.swap_space is None else self._asked("swap_space", total)
        )
        blocks = self._divide(size, self.block_bytes, 0)
        if options.swap_space is not None and size and not blocks[0]:
            least = _cost(self._sizes(1, 0), self.block_bytes)
            message = f"swap_space is {size:,} bytes, but one block takes {least:,} bytes ({format_size(least)})."
            raise InvalidArgument(f"{message} Raise it.", "swap_space")
        return blocks

    def free_bytes(self) -> int:
        return host_memory()[0]

    def free_bytes_for_update(self) -> int:
        return self.free_bytes()

    def pool_bytes(self) -> tuple[int, int]:
        """The device pool's default size, and the most that may be asked for."""
        available, total = self._host_share()
        return min(DEFAULT_DEVICE_POOL_ON_CPU, available // 2), total

    def describe(self) -> str:
        """Where the memory has gone, and what to change."""
        return f"Only {format_size(self._host_share()[0])} is free for each rank. Use a smaller model, or fewer ranks."

    def _host_share(self) -> tuple[int, int]:
        available, total = host_memory()
        return available // self.assignment.local_size, total // self.assignment.local_size

    def _asked(self, name: str, room: int) -> int:
        return self._check_room(name, parse_size(name, getattr(self.assignment.options, name)), room)

    def _check_room(self, name: str, wanted: int, room: int) -> int:
        if wanted > max(room, 0):
            raise InvalidArgument(
                f"{name} asks for {format_size(wanted)}, but the memory has {format_size(max(room, 0))} for each "
                "rank. Lower it. A bare number is GiB; sizes also take units, such as '512MB'.",
                name,
            )
        return wanted

    # ---- Dividing a budget among the cache groups. With one group, this is the budget over a block's price.

    @property
    def _context_blocks(self) -> int:
        return math.ceil(
            (self.assignment.options.max_model_len or self.assignment.spec.max_positions) / self.block_size
        )

    def _divide(self, budget: int, prices: Sequence[int], reserved: int, most: int = MOST_ROWS) -> list[int]:
        """The largest pools that cost no more than `budget`."""
        count = bisect_right(range(1, most + 1), budget, key=lambda count: _cost(self._sizes(count, reserved), prices))
        return self._sizes(count, reserved)

    def _divide_blocks(self, count: int, reserved: int) -> list[int]:
        """An option that counts blocks means blocks of all attention layers. States come on top, at least a few."""
        kinds = self.assignment.spec.cache_groups
        prices = [0 if kind.recurrent else kind.width for kind in kinds]
        blocks = self._divide(count * sum(prices), prices, reserved)
        return [max(size, 4) if kind.recurrent and count else size for kind, size in zip(kinds, blocks, strict=True)]

    def _sizes(self, count: int, reserved: int) -> list[int]:
        """Each group's blocks, if full attention has `count`.

        First comes one sequence of the whole context, which is `reserved` blocks long. It needs only one window and
        one state. What is left is for sequences of ordinary length, which each need those too, and for a step's new
        tokens. Unless the context was asked for, an eighth is for them in any case.
        """
        options = self.assignment.options
        ordinary = min(math.ceil(ORDINARY_TOKENS / self.block_size), self._context_blocks)
        spare = max(count - reserved, 0 if options.max_model_len else count // 8)
        sequences, step = spare / ordinary, min(spare, math.ceil(options.max_num_batched_tokens / self.block_size))

        def size(kind: CacheKind) -> int:
            span = kind.span(self.block_size)
            if kind.recurrent:  # Each has its own state, and leaves a snapshot.
                return min(count and 1 + math.ceil(2 * sequences), 4 * options.max_num_seqs)
            return min(count, span + math.ceil(sequences * min(span, ordinary)) + step)

        return list(map(size, self.assignment.spec.cache_groups))


def _cost(blocks: Sequence[int], prices: Sequence[int]) -> int:
    return sum(count * price for count, price in zip(blocks, prices, strict=True))


# ---- A GPU's accounts. Start-up runs the largest steps with a pool of one block, and the real pool gets the rest.
#
# torch counts for a whole process and the driver for a whole card, and either may hold other engines. So this engine's
# use is the growth in torch's count, and it must fit both its share of the card and what the driver says is free.

# For what the trial does not run: a full gather, with its fp8 original, and the staging of swaps and KV transfers.
HEADROOM = GATHER_BYTES * 3 // 2 + 4 * BATCH_BYTES
ADVICE = (
    "Lower max_num_batched_tokens, max_num_seqs or max_model_len, or use enforce_eager, quantization='int8' or more "
    "cards with tensor_parallel_size. gpu_memory_utilization sets the share of the card."
)


@dataclass
class GpuBudget(MemoryBudget):
    ranks_on_card: int

    def __post_init__(self) -> None:
        release_cached_memory()
        self._held_before = torch.cuda.memory_reserved(self.device)
        self._weights = 0
        self._total = torch.cuda.mem_get_info(self.device)[1]
        fraction = self.assignment.options.gpu_memory_utilization / self.ranks_on_card
        self._share = int(self._total * fraction)
        if self.ranks_on_card > 1:  # Or torch's cache could grow into what a neighbour has counted on.
            torch.cuda.set_per_process_memory_fraction(fraction, self.device)

    def begin_trial(self) -> None:
        """Call it once the weights are loaded."""
        release_cached_memory()
        torch.cuda.reset_peak_memory_stats(self.device)
        self._weights = self._held()

    def most_tokens(self) -> int:
        """No pool, and so no context, can hold more."""
        options, free = self.assignment.options, self.free_bytes()
        size = free if options.kv_cache_size is None else self._asked("kv_cache_size", free)
        if options.num_device_blocks is None:
            blocks = self._divide(size, self.block_bytes, self._context_blocks)
        else:
            blocks = self._divide_blocks(options.num_device_blocks, self._context_blocks)
        return sys.maxsize if self.assignment.spec.cache_groups[0].window else blocks[0] * self.block_size

    def free_bytes(self) -> int:
        return min(self._share - self._held(), torch.cuda.mem_get_info(self.device)[0])

    def free_bytes_for_update(self) -> int:
        """Since start-up, a trainer in this process may have added to torch's count. So only the driver's holds."""
        return torch.cuda.mem_get_info(self.device)[0]

    def pool_bytes(self) -> tuple[int, int]:
        given_back = torch.cuda.max_memory_reserved(self.device) - torch.cuda.memory_reserved(self.device)
        room = self.free_bytes() - given_back - HEADROOM
        return room * 99 // 100, room  # A restart must find room for the same pool, whatever has shifted a little.

    def describe(self) -> str:
        free, total = map(format_size, torch.cuda.mem_get_info(self.device))
        steps = torch.cuda.max_memory_reserved(self.device) - self._held_before - self._weights + HEADROOM
        return (
            f"This rank's weights take {format_size(self._weights)} and its steps {format_size(steps)}, of the "
            f"{format_size(self._share)} that it may use. {self.device} has {total}, of which {free} is free. {ADVICE}"
        )

    def _held(self) -> int:
        return torch.cuda.memory_reserved(self.device) - self._held_before


@contextmanager
def clean_refusals() -> Iterator[None]:
    """Around start-up. Running out of memory becomes a refusal, and a refusal leaves the card free for another try."""
    try:
        yield
    except (InvalidArgument, torch.OutOfMemoryError, torch.AcceleratorError) as error:
        traceback.clear_frames(error.__traceback__)  # They hold the weights for as long as the error lives.
        release_cached_memory()
        if isinstance(error, InvalidArgument) or "out of memory" not in str(error):
            raise
        # torch's first sentences give the request, the card's size and what is free. The rest is about its allocator.
        sizes = ". ".join(str(error).splitlines()[0].split(". ")[:3]).rstrip(".")
        raise InvalidArgument(f"The model and its largest step do not fit. {sizes}. {ADVICE}") from None
