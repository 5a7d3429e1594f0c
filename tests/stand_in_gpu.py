"""A stand-in for GPUs, so that the real CUDA path runs on a CPU. It asserts what torch's source requires.

Tensors lie in host memory but say that they are on a card, and each card keeps accounts as torch's caching allocator
does. A graph records the calls of its capture and makes them again, with no Python in between. The stand-in shows
nothing of speed, of the order of streams or of NCCL.
"""

import functools
import gc
import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

FLASH = torch.ops.aten._flash_attention_forward
WAITS = {"tolist", "item", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
MAY_MIX_DEVICES = {"copy_", "__getitem__", "__setitem__"}
MIB = 2**20
HOMES = {}  # The card of each storage that is on one. A cached tensor may outlive a test's machine.


@dataclass(eq=False)
class Segment:
    """One allocation from the driver. Tensors take parts of it, and it stays in torch's cache when they are gone."""

    pool: object
    size: int
    used: int = 0


@dataclass
class Card:
    index: int
    total: int
    segments: list = field(default_factory=list)
    peak_reserved: int = 0
    peak_allocated: int = 0
    fraction: float = 1.0
    has_context: bool = False

    def reserved(self):
        return sum(segment.size for segment in self.segments)

    def allocated(self):
        return sum(segment.used for segment in self.segments)

    def allocate(self, size, pool):
        roomy = [segment for segment in self.segments if segment.pool is pool and segment.size - segment.used >= size]
        if not roomy:
            if self.reserved() + size > self.total * self.fraction:
                self.empty_cache()
            if self.reserved() + size > self.total * self.fraction:
                raise torch.OutOfMemoryError(
                    f"CUDA out of memory. Tried to allocate {size / MIB:.2f} MiB. GPU {self.index} has a total "
                    f"capacity of {self.total / MIB:.2f} MiB of which {(self.total - self.reserved()) / MIB:.2f} MiB "
                    "is free. If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF."
                )
            roomy = [Segment(pool, size)]
            self.segments += roomy
        segment = min(roomy, key=lambda segment: segment.size - segment.used)
        segment.used += size
        self.peak_reserved = max(self.peak_reserved, self.reserved())
        self.peak_allocated = max(self.peak_allocated, self.allocated())
        return segment

    def empty_cache(self):
        """A graphs' pool is kept whole for as long as one of them lives."""
        self.segments = [each for each in self.segments if each.used or (each.pool and each.pool.graphs)]

    def reset_peaks(self):
        self.peak_reserved, self.peak_allocated = self.reserved(), self.allocated()


class Slot(int):
    """In a graph, the result of an earlier call."""


class Graph:
    def __init__(self, machine):
        self.machine, self.calls, self.slots = machine, [], WeakIdKeyDictionary()

    def record(self, function, arguments, result):
        if made := list(tensors_in(result)):
            self.calls.append((function, swapped(arguments, Tensor, lambda tensor: self.slots.get(tensor, tensor))))
            for place, tensor in enumerate(made):
                self.slots[tensor] = Slot(len(self.calls) * 1000 + place)
        elif function is Tensor.__setitem__:
            self.calls.append((function, swapped(arguments, Tensor, lambda tensor: self.slots.get(tensor, tensor))))

    def replay(self):
        self.machine.replays += 1
        made = {}
        with torch._C.DisableTorchFunction():
            for number, (function, arguments) in enumerate(self.calls, 1):
                args, kwargs = swapped(arguments, Slot, made.get)
                result = self.machine.run(function, args, kwargs)
                made |= {number * 1000 + place: tensor for place, tensor in enumerate(tensors_in(result))}
            for tensor, slot in self.slots.items():  # What the capture returned lies at the same address each time.
                if tensor.data_ptr() != made[slot].data_ptr():
                    tensor.copy_(made[slot])


class ThreadState(threading.local):
    device = 0
    capture = None
    pool = None
    stream = "default"


class Machine:
    def __init__(self):
        self.cards = [Card(0, 64 * MIB)]
        self.capability, self.arch_list, self.takes_tables = (9, 0), ["sm_75", "sm_80", "sm_90", "compute_120"], True
        self.flash_calls, self.captures, self.replays = [], 0, 0
        self.thread, self.fails_to_capture = ThreadState(), False

    def card(self, device=None):
        index = getattr(device, "index", None) if not isinstance(device, int) else device
        card = self.cards[self.thread.device if index is None else index]
        card.has_context = True
        return card

    def home(self, tensor):
        index = None if tensor.is_mkldnn else HOMES.get(tensor.untyped_storage()._cdata)
        return None if index is None else self.cards[index]

    def call(self, function, args, kwargs):
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        homes = [self.home(tensor) for tensor in tensors_in((args, kwargs))]
        card = source = next(filter(None, homes), None)
        if card and name in ("device", "is_cuda", "is_cpu"):
            return {"device": torch.device("cuda", card.index), "is_cuda": True, "is_cpu": False}[name]
        assert not kwargs.get("pin_memory"), "Under WSL, pinning may be refused."
        if name == "to" and isinstance(args[1:] and args[1], torch.device | str):
            args, kwargs = args[:1], kwargs | dict(zip(("device", "dtype"), args[1:], strict=False))
        if name == "cpu":
            function, kwargs = Tensor.to, {"device": "cpu"}
        if kwargs.get("device") is not None and (device := torch.device(kwargs["device"])).type != "meta":
            card, kwargs["device"] = self.card(device) if device.type == "cuda" else None, "cpu"
            if function is Tensor.to and card is not source:
                assert not self.thread.capture, "A graph cannot capture a copy from or to pageable memory."
                kwargs["copy"] = True
        if source and name not in MAY_MIX_DEVICES:
            for home, tensor in zip(homes, tensors_in((args, kwargs)), strict=True):
                assert home is source or tensor.ndim == 0, f"{name} got tensors on different devices."
        assert not (source and name == "numpy"), "NumPy cannot read a card's memory."
        assert not (source and name in WAITS and self.thread.capture), f"A graph cannot capture {name}."

        in_place = name.endswith("_") and not name.endswith("__")
        result = args[0] if in_place and self.thread.capture else self.run(function, args, kwargs)
        given = {tensor.untyped_storage()._cdata for tensor in tensors_in((args, kwargs))} if card else ()
        for tensor in tensors_in(result) if card else ():
            storage = tensor.untyped_storage()
            if storage._cdata not in given and storage._cdata not in HOMES:
                self._place(storage, card)
        if self.thread.capture:
            self.thread.capture.record(function, (args, kwargs), result)
        return result

    def _place(self, storage, card):
        key, size = storage._cdata, storage.nbytes()
        segment = card.allocate(size, self.thread.pool)
        HOMES[key] = card.index

        def free():
            segment.used -= size
            del HOMES[key]

        weakref.finalize(storage, free)

    def run(self, function, args, kwargs):
        return self.flash(*args, **kwargs) if function is FLASH else function(*args, **kwargs)

    def flash(self, q, k, v, q_starts, k_starts, max_q, max_k, *, scale, seqused_k, block_table=None, **rest):
        """The checks and the choice of kernel are those of `mha_varlen_fwd`, in torch's flash_api.cpp."""
        entries, paged, left = len(seqused_k), block_table is not None, rest.get("window_size_left")
        assert self.capability >= (8, 0) and q.dtype == k.dtype == v.dtype and q.dtype.itemsize == 2
        assert q.ndim == 3 and k.ndim == 3 + paged and k.shape == v.shape and q.shape[1] % k.shape[-2] == 0
        assert q.shape[2] == k.shape[-1] <= 256
        assert all(x.stride(-1) == 1 and x.stride(0) % 8 == x.stride(1) % 8 == 0 for x in (q, k, v))
        assert all(x.dtype == torch.int32 and x.is_contiguous() for x in (q_starts, k_starts, seqused_k))
        assert len(q_starts) == len(k_starts) == entries + 1 > 1 and q_starts[-1] == len(q)
        assert rest["is_causal"] and not rest["dropout_p"] and rest.get("window_size_right") in (None, 0)
        if paged:
            assert self.takes_tables and k.shape[1] % 256 == 0
            assert block_table.dtype == torch.int32 and block_table.stride(-1) == 1 and len(block_table) == entries
        assert self.thread.capture or self.thread.stream == "default"
        if self.thread.capture:  # A capture computes nothing, and changes no tensor.
            return (q.new_zeros(q.shape),)
        decoding = max_q == 1 and left is None
        # Any other paged call that torch splits writes each entry's output over the first one's.
        assert not paged or rest["num_splits"] == 1 or (decoding and q.shape[1] > k.shape[-2])
        self.flash_calls.append(SimpleNamespace(entries=entries, paged=paged, decoding=decoding, keys=max_k))
        outputs = []
        for entry, length in enumerate(seqused_k.tolist()):
            queries, start = q[q_starts[entry] : q_starts[entry + 1]], int(k_starts[entry])
            assert 0 < len(queries) <= max_q and len(queries) <= length <= max_k
            pages = block_table[entry, : -(-length // k.shape[1])].long() if paged else None
            keys, values = (x[pages].flatten(0, 1)[:length] if paged else x[start : start + length] for x in (k, v))
            assert len(keys) == length
            distance = torch.arange(length - len(queries), length)[:, None] - torch.arange(length)
            mask = (distance >= 0) & (distance <= (length if left is None else left))
            by_head = (x.transpose(0, 1).float() for x in (queries, keys, values))
            outputs.append(F.scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=True))
        return (torch.cat(outputs, 1).transpose(0, 1).to(q.dtype).contiguous(),)

    @contextmanager
    def capturing(self, graph, pool, capture_error_mode):
        self.captures += 1
        self.card().empty_cache()
        pool.graphs.add(graph)
        self.thread.capture, self.thread.pool = graph, pool
        before, self.thread.stream = self.thread.stream, "capture"
        try:
            yield
            if self.fails_to_capture:  # torch then never puts the stream back.
                raise RuntimeError("operation failed due to a previous error during capture")
            self.thread.stream = before
        finally:
            self.thread.capture = self.thread.pool = None

    @contextmanager
    def on_stream(self, stream):
        if stream:
            self.card()  # Entering asks for the present stream of the thread's own device.
        before = self.thread.stream
        try:
            yield
        finally:
            self.thread.stream = before

    def cuda_functions(self):
        def stream(device):
            return SimpleNamespace()

        def set_device(device):
            self.thread.device = self.card(device).index

        return {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "device_count": lambda: len(self.cards),
            "current_device": lambda: self.thread.device,
            "set_device": set_device,
            "get_arch_list": lambda: self.arch_list,
            "get_device_name": lambda device=None: "the stand-in",
            "get_device_capability": lambda device=None: self.capability,
            "get_device_properties": lambda device: SimpleNamespace(uuid=f"card-{self.card(device).index}"),
            "mem_get_info": lambda device=None: ((card := self.card(device)).total - card.reserved(), card.total),
            "memory_reserved": lambda device=None: self.card(device).reserved(),
            "memory_allocated": lambda device=None: self.card(device).allocated(),
            "max_memory_reserved": lambda device=None: self.card(device).peak_reserved,
            "max_memory_allocated": lambda device=None: self.card(device).peak_allocated,
            "reset_peak_memory_stats": lambda device=None: self.card(device).reset_peaks(),
            "set_per_process_memory_fraction": lambda share, device: setattr(self.card(device), "fraction", share),
            "empty_cache": lambda: [card.empty_cache() for card in self.cards],
            "Stream": stream,
            "current_stream": stream,
            "stream": self.on_stream,
            "graph_pool_handle": lambda: SimpleNamespace(graphs=weakref.WeakSet()),
            "CUDAGraph": lambda: Graph(self),
            "graph": self.capturing,
        }


class OnMachine(TorchFunctionMode):
    def __init__(self, machine):
        self.machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return self.machine.call(function, args, dict(kwargs or {}))


def tensors_in(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            if isinstance(part, Tensor | tuple | list | dict):
                yield from tensors_in(part)


def swapped(value, kind, swap):
    if isinstance(value, dict):
        return {key: swapped(part, kind, swap) for key, part in value.items()}
    if type(value) in (tuple, list):
        return type(value)(swapped(part, kind, swap) for part in value)
    return swap(value) if isinstance(value, kind) else value


def fit_package_to(machine, monkeypatch):
    """The card is a thousand times smaller than a real one, and so are the buffers whose size is fixed."""
    from minidist.kv import memory as gpu_memory
    from minidist.kv import pool as kv_pool
    from minidist.ops.attention import gathering, select

    for module, name in ((gathering, "GATHER_BYTES"), (kv_pool, "BATCH_BYTES"), (gpu_memory, "HEADROOM")):
        monkeypatch.setattr(module, name, getattr(module, name) // 1024)
    monkeypatch.setattr(select, "kernel_takes_tables", lambda: machine.takes_tables)
    monkeypatch.setattr(select, "works", functools.cache(select._works))
    monkeypatch.setattr(gc, "collect", lambda: 0)  # It is slow, and nothing here may depend on it.


@pytest.fixture
def gpu(monkeypatch):
    """This thread, and every thread that starts during the test, sees the machine."""
    machine, start_thread = Machine(), threading.Thread.start

    def start(thread):
        run = thread.run

        def run_on_machine():
            with OnMachine(machine):
                run()

        thread.run = run_on_machine
        start_thread(thread)

    for name, function in machine.cuda_functions().items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(threading.Thread, "start", start)
    fit_package_to(machine, monkeypatch)
    with OnMachine(machine):
        yield machine
