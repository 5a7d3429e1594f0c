"""An observer that notes every step and the state of the pools, and writes the trace when the engine closes."""

import json
import time
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import Any
from weakref import WeakSet

from minidist.common.options import EngineOptions
from minidist.common.plans import Chunk
from minidist.common.sequence import Sequence, State
from minidist.common.validation import check_writable
from minidist.engine.observer import Observer
from minidist.engine.scheduler import Scheduler, Step
from minidist.kv.blocks import BlockPool
from minidist.platform.logs import background_logger
from minidist.text.tokenizer import Tokenizer

log = background_logger(__name__)
PAGE_FORMAT = 3  # Of the data in a page. Older pages still open, since each holds the code that reads it.
MOST_STEPS = 2000
MOST_SEQUENCES = 500
MOST_BLOCKS = 512  # Drawn of each pool.
MOST_TEXT_TOKENS = 64


class Recorder(Observer):
    def __init__(self, options: EngineOptions, tokenizer: Tokenizer) -> None:
        self._file, self._layouts, self._tokenizer = str(options.trace), options.replicas(), tokenizer
        check_writable("trace", self._file, (".html", ".json"))
        self.schedulers: dict[int, Scheduler] = {}  # The engine's own table, once it has started.
        self._lanes: dict[Sequence, int] = {}
        self._events: dict[Sequence, list[tuple[str, float]]] = {}  # Of each lane, as they are to be drawn.
        self._recomputing: WeakSet[Sequence] = WeakSet()  # They have output, but no new token since they lost their KV.
        self._steps: list[dict[str, Any]] = []
        self._in_flight: dict[Step, dict[str, Any]] = {}
        self._last_pools: dict[int, Any] = {}  # Of each replica, as last noted.
        self._capped = False

    def on_event(self, seq: Sequence, event: str, now: float) -> None:
        if event == "queued":
            if len(self._lanes) < MOST_SEQUENCES:
                self._lanes[seq], self._events[seq] = len(self._lanes), []
            else:
                self._capped = True
        elif event == "recompute" and seq.output_ids:  # It is a second prefill, which ends with the next token.
            self._recomputing.add(seq)
            event = "prefill_begin"
        elif event == "decode_begin" and seq.state is State.WAITING:  # Its KV transfer has failed.
            event = "preempted"
        if seq in self._events:
            self._events[seq].append((event, now))

    def on_token(self, seq: Sequence, now: float) -> None:
        if seq in self._recomputing:
            self._recomputing.remove(seq)
            self.on_event(seq, "decode_begin", now)

    def on_step_begin(self, scheduler: Scheduler, step: Step, now: float) -> None:
        if len(self._steps) >= MOST_STEPS:
            self._capped = True
            return
        self._in_flight[step] = {
            "replica": scheduler.replica,
            "begin": now,
            "end": now,
            "chunks": list(map(self._chunk, step.sequences, step.chunks)),
            "copies": len(step.copies),
            "drafts": step.num_draft_tokens,
            "accepted": 0,
            "held": len(scheduler.cache.groups[0].device.ref_counts),
            "states": sum(len(group.device.ref_counts) for group in scheduler.cache.groups if group.kind.recurrent),
            "pools": self._changed_pools(),
        }
        self._steps.append(self._in_flight[step])

    def on_step_end(self, scheduler: Scheduler, step: Step, now: float) -> None:
        if notes := self._in_flight.pop(step, None):
            notes |= {"end": now, "accepted": step.num_accepted}

    def on_close(self) -> None:
        try:
            write_trace(self._file, self._trace())
            log.info("Wrote the trace to %s.%s", self._file, "" if self._lanes else " It is empty: no request ran.")
        except OSError as error:
            log.error("Could not write the trace: %s", error)

    def _chunk(self, seq: Sequence, chunk: Chunk) -> dict[str, Any]:
        return {
            "lane": self._lanes.get(seq, -1),
            "kind": "decode" if seq.output_ids and seq not in self._recomputing else "prefill",
            "start": chunk.start,
            "end": chunk.end,
            "drafts": chunk.num_drafts,
        }

    def _changed_pools(self) -> dict[int, Any]:
        """Of any replica, since an idle one's change too: a KV transfer frees its blocks. One that is down has None."""
        pools: dict[int, Any] = dict.fromkeys(range(len(self._layouts)))
        everyone = [seq for each in self.schedulers.values() for seq in each.running + each.waiting]
        everyone += self._lanes  # While no decode replica is up, those that wait for one are in no replica's queue.
        for replica, scheduler in self.schedulers.items():
            held = {seq: kv.held for seq in everyone if (kv := seq.remote_kv) and kv.replica == replica}
            held |= {seq: scheduler.cache.held(seq) for seq in scheduler.running}
            on_host = {seq: seq.host_tables for seq in scheduler.waiting if seq.host_tables}
            pools[replica] = [
                {
                    "kind": "state" if group.kind.recurrent else "window block" if group.kind.window else "block",
                    "device": self._pool(group.device, {seq: tables[index] for seq, tables in held.items()}),
                    "host": self._pool(group.host, {seq: tables[index] for seq, tables in on_host.items()}),
                }
                for index, group in enumerate(scheduler.cache.groups)
            ]
        changed = {replica: now for replica, now in pools.items() if now != self._last_pools.get(replica)}
        self._last_pools = pools
        return changed

    def _pool(self, pool: BlockPool, tables: dict[Sequence, list[int]]) -> dict[str, Any]:
        """Each block is 0 if blank, 1 if cached, or the list of the lanes that hold it."""
        blocks: list[Any] = [int(block in pool.cached) for block in range(min(pool.size, MOST_BLOCKS))]
        for seq, table in tables.items():
            for block in table:
                if block < MOST_BLOCKS and block in pool.ref_counts:
                    blocks[block] = [*(blocks[block] or ()), self._lanes.get(seq, -1)]
        while blocks and blocks[-1] == 0:
            blocks.pop()
        return {"size": pool.size, "held": len(pool.ref_counts), "blocks": blocks}

    def _trace(self) -> dict[str, Any]:
        now, decode = time.monotonic(), self._tokenizer.decode
        requests = [
            {
                "id": f"{seq.request_id}.{seq.index}" if seq.params.n > 1 else seq.request_id,
                "prompt": decode(list(seq.prompt_ids[-MOST_TEXT_TOKENS:])),
                "output": decode(list(seq.output_ids[:MOST_TEXT_TOKENS])),
                "spans": spans(events, now),
            }
            for seq, events in self._events.items()
        ]
        replicas = [f"replica {index} ({layout.role})" for index, layout in enumerate(self._layouts)]
        limits = f"{MOST_STEPS:,} steps and {MOST_SEQUENCES} requests" if self._capped else None
        return {
            "format": PAGE_FORMAT,
            "capped_at": limits,
            "replicas": replicas,
            "requests": requests,
            "steps": self._steps,
        }


# ---- Writes a trace as one self-contained page, or in the Trace Event format that Perfetto opens.

FORMAT = 1  # Of the Trace Event file. It says "guesses" for draft tokens, and "migration" for a KV transfer.
STATE_AFTER = {
    "queued": "queued",
    "prefill_begin": "prefill",
    "prefill_end": "queued",  # In a split, it now waits for room on a decode replica.
    "migration_begin": "migration",
    "decode_begin": "decode",
    "swap_out": "swapped",
    "preempted": "queued",
    "restart": "queued",
}


def spans(events: list[tuple[str, float]], now: float) -> list[tuple[str, float, float]]:
    """A request's events as (state, begin, end). After a swap or a recompute it goes back to what it was doing."""
    result, working = [], "prefill"
    for (event, begin), (_, end) in pairwise([*events, ("", now)]):
        working = {"prefill_begin": "prefill", "prefill_end": "decode", "decode_begin": "decode"}.get(event, working)
        state = working if event in ("swap_in", "recompute") else STATE_AFTER.get(event)
        if state:
            result.append((state, begin, end))
    return result


def write_trace(name: str, trace: dict[str, Any]) -> None:
    if name.lower().endswith(".json"):
        Path(name).write_text(json.dumps(_trace_events(trace)), encoding="utf-8")
        return
    # Inside a script element only "<" can start markup, and JSON lets us escape it.
    data = json.dumps(trace, separators=(",", ":")).replace("<", "\\u003c")
    page = files("minidist.trace").joinpath("page.html").read_text(encoding="utf-8")
    Path(name).write_text(page.replace("TRACE_DATA", data), encoding="utf-8")


def _trace_events(trace: dict[str, Any]) -> dict[str, Any]:
    def label(kind: str, process: int, lane: int, name: str) -> dict[str, Any]:
        return {"ph": "M", "name": f"{kind}_name", "pid": process, "tid": lane, "args": {"name": name}}

    def slice_(process: int, lane: int, name: str, begin: float, end: float, **details: Any) -> dict[str, Any]:
        return {
            "ph": "X",
            "name": name,
            "pid": process,
            "tid": lane,
            "ts": begin * 1e6,
            "dur": (end - begin) * 1e6,
            "args": details,
        }

    events = [label("process", 1, 0, "replicas"), label("process", 2, 0, "requests")]
    events += [label("thread", 1, lane, name) for lane, name in enumerate(trace["replicas"])]
    free_at: dict[int, float] = {}
    for step in trace["steps"]:
        # Slices of one lane may not overlap, so a pipeline's step is shown from when the one before it returned.
        begin = max(step["begin"], free_at.get(step["replica"], 0))
        free_at[step["replica"]] = end = max(begin, step["end"])
        tokens = sum(chunk["end"] - chunk["start"] for chunk in step["chunks"])
        details = {"tokens": tokens, "sequences": len(step["chunks"]), "blocks": step["held"]}
        if step["states"]:
            details["states"] = step["states"]
        if step["drafts"]:
            details |= {"guesses": step["drafts"], "accepted": step["accepted"]}
        events.append(slice_(1, step["replica"], "step", begin, end, **details))
    for lane, request in enumerate(trace["requests"]):
        events.append(label("thread", 2, lane, f"request {request['id']}"))
        events += [slice_(2, lane, *span) for span in request["spans"]]
    return {"traceEvents": events, "otherData": {"format": FORMAT, "capped_at": trace["capped_at"]}}
