"""Measure latency and goodput under an open-loop load, on our engine or any OpenAI-compatible server."""

import argparse
import importlib.util
import json
import logging
import os
import sys
import time
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException
from typing import Any

from minidist.common.errors import EngineError, InvalidArgument
from minidist.common.flags import add_engine_flags, add_model_argument, flag, given
from minidist.common.options import DEFAULT_MODEL, EngineOptions
from minidist.common.sampling_params import SamplingParams
from minidist.common.sequence import Sequence
from minidist.common.validation import check_number, check_writable
from minidist.engine.observer import Observer
from minidist.llm import LLM
from minidist.platform.logs import format_table
from minidist.text.request import Request
from minidist.tools.goodput import AS_MEASURED, Sample, Targets, highest_rate, milliseconds, summarize
from minidist.tools.workload import Arrival, Load, add_workload_flags, read_load, read_targets, save_result

log = logging.getLogger(__name__)
WARM_UP_REQUESTS = 4
Send = Callable[[list[Arrival]], list[Sample]]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_argument(parser)
    add("--url", help="A server to load, such as http://127.0.0.1:8000. Default: start our own engine.")
    add("--api-key", help="For --url. Default: MINIDIST_API_KEY, if set.")
    add("--timeout", type=float, default=300, help="Seconds after which a request to --url fails. Default: 300.")
    add("--rate", type=float, nargs="+", action="extend", help="Requests a second. Default: search for the goodput.")
    add("--num-requests", type=int, default=60, help="At each rate. Default: %(default)s.")
    add("--output", metavar="FILE", help="Save the results as JSON, with a record of each request.")
    add("--plot", metavar="FILE", help="Draw attainment against rate, as .png, .svg or .pdf. Needs matplotlib.")
    add_workload_flags(parser)
    add_engine_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    _check(arguments)
    targets, load_for, options = read_targets(arguments), read_load(arguments), given(arguments, EngineOptions)
    with ExitStack() as stack:
        send: Send
        if arguments.url:
            name = None if arguments.model is DEFAULT_MODEL else arguments.model  # That very object: no --model.
            api_key = arguments.api_key or os.environ.get("MINIDIST_API_KEY")
            server = Server(arguments.url, api_key, arguments.timeout, name)
            send, context, model = server.run, server.connect() or sys.maxsize, server.model
        else:
            llm = stack.enter_context(LLM(arguments.model, **AS_MEASURED | options))
            send, context, model = partial(run_on_engine, llm), llm.max_model_len, llm.model
        runs, goodput, verdict = _measure(send, load_for(context), targets, arguments.rate, arguments.num_requests)

    is_lower_bound = goodput == runs[-1]["rate"]
    if is_lower_bound:
        advice = "Try a higher --rate" if arguments.rate else "A longer burst may sustain more: raise --num-requests"
        verdict += f"\nThis is only a lower bound, since the highest rate that was tried met the targets. {advice}."
    print(f"{runs_table(runs)}\n\n{verdict}")
    if arguments.output:
        result = {
            "url": arguments.url,
            "options": options,
            "goodput": goodput,
            "goodput_is_lower_bound": is_lower_bound,
        }
        save_result(arguments, model, result | {"runs": runs})
    if arguments.plot:
        plot_attainment(runs, targets, arguments.plot)
    return int(any(run["failed"] for run in runs))


def _measure(
    send: Send, load: Load, targets: Targets, rates: list[float] | None, count: int
) -> tuple[list[Any], float, str]:
    runs: list[dict[str, Any]] = []

    def attained(rate: float) -> float:
        samples = send(arrivals := load.arrivals(rate, count))
        runs.append(summarize(rate, samples, targets) | {"records": list(map(_record, arrivals, samples))})
        log.info("At %.3g requests/s, %.0f%% met the targets.", rate, 100 * runs[-1]["attainment"])
        if error := next((sample.error for sample in samples if sample.error), None):
            log.warning("%d requests failed, and count as misses. The first: %s", runs[-1]["failed"], error)
        return targets.share(samples)

    warm_up = send(load.arrivals(1e9, min(count, WARM_UP_REQUESTS)))
    if all(sample.error for sample in warm_up):
        raise EngineError(f"Every request of the warm-up failed. The first: {warm_up[0].error}")
    if rates:
        goodput = max([rate for rate in rates if attained(rate) >= targets.attainment], default=0.0)
        verdict = f"Highest of these rates with {targets}: {goodput:.3g} requests/s."
    else:
        # A short run can meet loose targets at any rate, so the search stops at what a burst sustains.
        capacity = summarize(0, send(load.arrivals(1e9, count)), targets)["requests_per_second"]
        if not capacity:
            raise EngineError("Every request of a burst failed, so there is no rate to search from. Give --rate.")
        goodput = highest_rate(attained, targets.attainment, capacity / 2, 0.1, (capacity / 8, capacity))
        verdict = f"Goodput, with {targets}: {goodput:.3g} requests/s. Saturated throughput: {capacity:.3g} requests/s."
    runs.sort(key=lambda run: run["rate"])
    if not goodput:
        best = max(runs, key=lambda run: run["attainment"])
        reached = " and ".join(f"--{name} {best[name]['p90']:.3g}" for name in ("ttft", "tpot") if best[name])
        verdict = f"No rate tried had {targets}. Nearest: {best['attainment']:.0%} at {best['rate']:.3g} requests/s"
        verdict += f", where the 90th percentiles were {reached}." if reached else "."
    return runs, goodput, verdict


def _record(arrival: Arrival, sample: Sample) -> dict[str, Any]:
    return {
        "arrival": arrival.time,
        "prompt_tokens": len(arrival.prompt),
        "output_tokens": sample.num_tokens,
        "ttft": None if sample.error else sample.ttft,
        "tpot": None if sample.error or sample.num_tokens < 2 else sample.tpot,
        "error": sample.error,
    }


def _check(arguments: argparse.Namespace) -> None:
    check_number("--num-requests", arguments.num_requests, int, 1, 100_000)
    check_number("--timeout", arguments.timeout, float, 0.01)
    for rate in arguments.rate or ():
        check_number("--rate", rate, float, 1e-4)
    if arguments.url and (unused := set(given(arguments, EngineOptions)) - {"seed"}):
        raise InvalidArgument(f"{flag(min(unused))} sets up our own engine, so it cannot go with --url. Drop one.")
    if arguments.api_key and not arguments.url:
        raise InvalidArgument("--api-key is for a server. Give --url too, or drop it.")
    if arguments.output:
        check_writable("--output", arguments.output)
    if arguments.plot:
        check_writable("--plot", arguments.plot, (".png", ".svg", ".pdf"))
        if not importlib.util.find_spec("matplotlib"):
            raise InvalidArgument('--plot needs matplotlib. In the project\'s folder: pip install ".[plot]"')


# ---- The runs as a table and as a plot

TIMES = {
    "ttft": "TTFT",
    "tpot": "TPOT",
    "inter_token": "inter-token",
    "mean_seconds_in": "queue/prefill/migration/decode",
}


def runs_table(runs: list[dict[str, Any]]) -> str:
    rows = [["rate", "attained", "failed", "requests/s", "tokens/s", *TIMES.values()]]
    for run in runs:
        counts = [f"{run['rate']:.3g}", f"{run['attainment']:.0%}", str(run["failed"])]
        rates = [f"{run['requests_per_second']:.3g}", f"{run['output_tokens_per_second']:.0f}"]
        rows.append(counts + rates + [milliseconds(run[name]) for name in TIMES])
    return format_table(rows) + "\nTimes are in ms: latencies as p50/p90/p99, and phases as means."


def plot_attainment(runs: list[dict[str, Any]], targets: Targets, file: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot([run["rate"] for run in runs], [100 * run["attainment"] for run in runs], marker="o")
    axes.axhline(100 * targets.attainment, color="grey", linestyle="--")
    axes.set(xlabel="requests a second", ylabel="% of requests within both targets", ylim=(0, 103), xlim=(0, None))
    axes.set_title(f"TTFT {targets.ttft:g} s, TPOT {targets.tpot:g} s")
    figure.savefig(file)


# ---- Sending a load to our own engine or to a server, and noting when each token came


def on_schedule(arrivals: list[Arrival]) -> Iterator[tuple[Arrival, Sample]]:
    """Yields each when it is due. If we are late, the delay counts against the request."""
    began = time.monotonic()
    for arrival in arrivals:
        time.sleep(max(0, began + arrival.time - time.monotonic()))
        yield arrival, Sample(began + arrival.time)


class TokenClock(Observer):
    """Notes when each request's tokens came."""

    def __init__(self) -> None:
        self.times: dict[str, list[float]] = defaultdict(list)

    def on_token(self, seq: Sequence, now: float) -> None:
        self.times[seq.request_id].append(now)


def run_on_engine(llm: LLM, arrivals: list[Arrival]) -> list[Sample]:
    samples: list[Sample] = []
    started: list[tuple[Sample, Request]] = []
    llm.observers.add(clock := TokenClock())
    for arrival, sample in on_schedule(arrivals):
        samples.append(sample)
        params = SamplingParams(max_tokens=arrival.max_tokens, temperature=0, ignore_eos=True)
        try:
            request = llm.prepare(arrival.prompt, params)
        except InvalidArgument as error:
            sample.error = str(error)
        else:
            llm.submit([request])
            started.append((sample, request))
    for sample, request in started:
        output = request.result()
        sample.token_times = clock.times[output.request_id]
        sample.num_tokens, sample.error = len(sample.token_times), output.outputs[0].error
        sample.events = [("queued", sample.arrival), *output.events[1:]]
    llm.observers.remove(clock)
    return samples


@dataclass
class Server:
    url: str
    api_key: str | None
    timeout: float
    model: str | None = None

    def connect(self) -> int | None:
        """Checks that it answers, learns the model's name if we have none, and returns the context if it tells."""
        if not self.url.startswith(("http://", "https://")):
            raise InvalidArgument(f"--url must begin with http:// or https://, unlike {self.url!r}.")
        try:
            with self._open("models") as response:
                card = json.load(response)["data"][0]
            self.model = self.model or card["id"]
        except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
            advice = "Start it, or check --url and --api-key"
            raise EngineError(f"No OpenAI-compatible server answers at {self.url} ({error}). {advice}.") from None
        context = card.get("max_model_len")
        return context if isinstance(context, int) else None

    def run(self, arrivals: list[Arrival]) -> list[Sample]:
        with ThreadPoolExecutor(len(arrivals)) as threads:  # Never wait for a thread: that would close the loop.
            futures = [threads.submit(self._complete, arrival, sample) for arrival, sample in on_schedule(arrivals)]
        return [future.result() for future in futures]

    def _complete(self, arrival: Arrival, sample: Sample) -> Sample:
        body: dict[str, Any] = {
            "model": self.model,
            "prompt": arrival.prompt,
            "max_tokens": arrival.max_tokens,
            "temperature": 0,
        }
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        sample.error = "The stream ended before the answer did."
        try:
            with self._open("completions", body) as response:
                for line in response:
                    if time.monotonic() > sample.arrival + self.timeout:
                        raise TimeoutError("timed out")
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        _note(json.loads(line[5:]), sample)
        except urllib.error.HTTPError as error:
            sample.error = f"{error}: {error.read(300).decode(errors='replace')!r}"
        except (OSError, HTTPException, ValueError, AttributeError) as error:
            sample.error = repr(error)
        return sample

    def _open(self, route: str, body: dict[str, Any] | None = None) -> Any:
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        url = f"{self.url.rstrip('/').removesuffix('/v1')}/v1/{route}"
        request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # A proxy's delays are not the server's.
        return direct.open(request, timeout=self.timeout if body else 10)


def _note(chunk: dict[str, Any], sample: Sample) -> None:
    if chunk.get("error"):
        raise ValueError(chunk["error"])
    for choice in chunk.get("choices") or ():
        if choice.get("text") or not choice.get("finish_reason") or not sample.token_times:
            sample.token_times.append(time.monotonic())
        if choice.get("finish_reason"):
            sample.error = None
    reported = (chunk.get("usage") or {}).get("completion_tokens")
    sample.num_tokens = reported or max(sample.num_tokens, len(sample.token_times))
