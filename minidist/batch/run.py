"""Answer prompts from the command line or a file."""

import argparse
import dataclasses
import itertools
import json
import logging
import os
import queue
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, redirect_stderr, suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TextIO, cast

from minidist.batch.results import ResultFile, ResultStream
from minidist.batch.rows import JSON_SUFFIXES, TABLE_SUFFIXES, Row, read_rows
from minidist.batch.settings import Migration, contexts_for, engine_identity, flags_digest, model_digest
from minidist.batch.table import Table
from minidist.batch.tasks import Occurrences, Task, TaskMaker, as_chat, digest
from minidist.common.errors import InvalidArgument
from minidist.common.flags import add_declared, add_engine_flags, add_model_argument, given, text
from minidist.common.options import EngineOptions
from minidist.common.outputs import CompletionOutput, Logprobs, RequestOutput
from minidist.common.sampling_params import SamplingParams, with_defaults
from minidist.common.validation import Json, declared
from minidist.llm import LLM
from minidist.platform.logs import REFRESH_SECONDS, BackgroundStream, Progress, flush
from minidist.platform.terminal import show, show_answer
from minidist.text.request import Request

log = logging.getLogger(__name__)
Results = ResultFile | ResultStream
QUESTIONS = (
    "What is the capital of France?",
    "In one sentence, what is a cache in computing?",
    "Write a one-line Python function that adds two numbers.",
)
NEXT_STEPS = """
Next, with the environment activated, try:
  minidist chat          to talk to the model
  minidist run --help    to answer a file of prompts, or label a table
  minidist serve         for a server that OpenAI's clients can call
  python -m course       to build an engine of your own
"""
IMPOSSIBLE = -9999.0  # OpenAI's log-probability for such a token, since JSON has no infinity.
MAX_WARNINGS = 5  # Of each kind. The closing line counts them all.
REMARKS = {
    "max_tokens": "cut short by --max-tokens",
    "context": "cut short by the end of the context",
    "silent": "blank, so try --chat, since this model expects a conversation",
    "blank": "with nothing in the template's columns",
    "repeated": "with an id that an earlier row has",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add, add_text = parser.add_argument, partial(parser.add_argument, type=text, metavar="TEXT")
    add_model_argument(parser)
    add_text("--prompt", action="append", default=[], help="A prompt. Repeat it for more.")
    add("--input", metavar="FILE", help="A .txt, .csv, .tsv or .jsonl file; - is standard input.")
    add("--output", metavar="FILE", help="A .csv, .tsv or .jsonl file; - is standard output. Run again to resume.")
    add("--overwrite", action="store_true", help="Discard the answers that --output holds, and start again.")
    add_text("--prompt-template", help='Builds each prompt from a row\'s columns: "Rate: {review text}".')
    add("--id-column", metavar="NAME", help="The column that gives each result its id.")
    add("--chat", action="store_true", help="Send each prompt through the chat template, as a user's.")
    add_text("--system", "--system-prompt", help="A system message. It implies --chat.")
    add_declared(parser, SamplingParams, "sampling options", set(declared(SamplingParams)) - {"seed"})
    add_engine_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    sampling = given(arguments, SamplingParams)
    is_demo = not arguments.prompt and not arguments.input
    if is_demo:
        sampling = {"max_tokens": 64, "temperature": 0.0} | sampling
    # Refuse bad flags, and an input that does not suit them, before anything is written or loaded.
    if for_table := _is_table(arguments.output):
        _check_not_input(arguments.output, arguments.input)
    prompting = arguments.prompt_template, arguments.id_column, arguments.system, arguments.chat
    maker = TaskMaker(*prompting, sampling, for_table)
    params, engine = SamplingParams(**maker.defaults(0, {})), EngineOptions(**given(arguments, EngineOptions))
    rows, more_is_ready = _open_input(arguments, maker)
    tasks = maker.tasks(rows)

    @cache
    def migration() -> Migration:
        nonlocal tasks
        tasks = iter(all_tasks := list(tasks))
        return Migration(arguments, all_tasks)

    with ExitStack() as stack:
        table = Table(arguments.output, arguments.overwrite) if for_table else None
        results = stack.enter_context(closing(_open_results(arguments, table, migration)))
        summary = stack.enter_context(closing(Summary()))
        try:
            with _start_engine(arguments, engine, results) as llm:
                if params.structured_outputs:
                    llm.prepare([0], params)  # A bad schema gets one message, not one for each row.
                summary.could_chat = bool(getattr(llm.tokenizer.hf, "chat_template", None))
                if is_demo and summary.could_chat:
                    tasks = (task._replace(fields=as_chat(task.fields)) for task in tasks)
                if _streams(arguments, params):
                    rate = _stream(llm, tasks, summary)
                else:
                    rate = _answer(llm, tasks, more_is_ready, results, summary, _estimate_rows(arguments.input))
        except KeyboardInterrupt:
            BackgroundStream().write(f"Interrupted. {results.after_interrupt()}\n")
            raise
        try:
            results.finish()
            if table:
                table.write()
        finally:
            BackgroundStream().write(summary.closing_line(rate) + "\n" + (NEXT_STEPS if is_demo else ""))
    return 1 if summary.counts["failed"] else 0


def _start_engine(arguments: argparse.Namespace, engine: EngineOptions, results: Results) -> LLM:
    """Each setting is compared with the earlier answers' as soon as it is known."""
    # Otherwise a library's progress bar could end the run, by writing to a closed standard error.
    with redirect_stderr(cast(TextIO, BackgroundStream())), ExitStack() as on_refusal:
        results.require("settings", lambda: flags_digest(arguments))
        results.require("model", lambda: model_digest(arguments.model, engine))
        llm = on_refusal.enter_context(LLM(arguments.model, **given(arguments, EngineOptions)))
        results.require("engine", lambda: engine_identity(llm))
        on_refusal.pop_all()
    return llm


def _open_input(arguments: argparse.Namespace, maker: TaskMaker) -> tuple[Iterator[Row], Callable[[], bool]]:
    """The rows, and a function that says whether the next can be had without waiting."""
    name, columns = arguments.input, maker.columns()
    prompts = arguments.prompt or ([] if name else QUESTIONS)
    rows = maker.checked(Row(number, {"prompt": prompt}) for number, prompt in enumerate(prompts, 1))
    if not name:
        return rows, lambda: True
    if name != "-" and os.path.isfile(name):
        return itertools.chain(rows, maker.checked(read_rows(name, columns))), lambda: True
    pipe, is_ready = _read_ahead(read_rows(name, columns))
    return itertools.chain(rows, maker.checked(pipe)), is_ready


def _read_ahead(rows: Iterator[Row]) -> tuple[Iterator[Row], Callable[[], bool]]:
    """A pipe is read on a thread, so that answers need not wait for a writer that is slow."""
    ready: queue.Queue[Row | Exception] = queue.Queue(maxsize=1024)

    def read() -> None:
        try:
            while True:
                ready.put(next(rows))
        except Exception as error:  # StopIteration too.
            ready.put(error)

    def take() -> Row | Exception:
        while True:
            with suppress(queue.Empty):  # On Windows, Ctrl-C does not interrupt a wait.
                return ready.get(timeout=REFRESH_SECONDS)

    def taken() -> Iterator[Row]:
        while isinstance(row := take(), Row):
            yield row
        ready.put(row)  # So that the end still counts as ready.
        if not isinstance(row, StopIteration):
            raise row

    threading.Thread(target=read, daemon=True).start()
    return taken(), lambda: not ready.empty()


def _estimate_rows(name: str | None) -> int | None:
    """For the progress bar, from the lines at a file's start."""
    if not name or name == "-" or not os.path.isfile(name):
        return None
    with open(name, "rb") as file:
        start = file.read(2**20)
    return start.count(b"\n") * os.path.getsize(name) // len(start)


def _is_table(name: str | None) -> bool:
    """Refuses an output whose extension promises a format that we do not write."""
    if name is None or _is_device(name):
        return False
    suffix = Path(name).suffix.lower()
    if suffix not in ("", *JSON_SUFFIXES, *TABLE_SUFFIXES):
        advice = "Use .csv or .tsv for a table that Excel opens, or .jsonl."
        if os.path.exists(name):
            advice += f" If {name} holds an earlier run's results, rename it to one of these, and the run resumes."
        raise InvalidArgument(f"Cannot write {suffix} files. {advice}")
    return suffix in TABLE_SUFFIXES


def _is_device(name: str) -> bool:
    """Or a pipe."""
    return os.path.exists(name) and not os.path.isfile(name) and not os.path.isdir(name)


def _check_not_input(name: str, input_name: str | None) -> None:
    if input_name and os.path.realpath(input_name) == os.path.realpath(name):
        raise InvalidArgument(f"{name} is the input. Choose another --output.")


def _open_results(arguments: argparse.Namespace, table: Table | None, migration: Callable[[], Migration]) -> Results:
    name = table.record if table else arguments.output
    if name is None and not arguments.input:
        return ResultStream(None)
    if name in (None, "-", "/dev/stdout"):
        return ResultStream(sys.stdout.buffer)
    if _is_device(name):
        return ResultStream(open(name, "wb"))
    _check_not_input(name, arguments.input)
    return ResultFile(name, arguments.overwrite, migration)


# ---- From tasks to results


class Started(NamedTuple):
    task: Task
    requests: list[Request]
    result: Callable[[], Json]  # Call it once they have all ended.


def _streams(arguments: argparse.Namespace, params: SamplingParams) -> bool:
    """Whether a person is watching for the text of one answer, or of the demo's."""
    is_only_text = params.n == 1 and params.logprobs is None and params.prompt_logprobs is None
    has_files = arguments.input or arguments.output
    return is_only_text and not has_files and len(arguments.prompt) <= 1 and sys.stdout.isatty()


def _stream(llm: LLM, tasks: Iterator[Task], summary: "Summary") -> float:
    """Shows each answer as it is made. Returns the tokens a second."""
    began = time.perf_counter()
    flush()
    for task in tasks:
        summary.note_row(task)
        show(f"> {task.row.fields['prompt']}\n", sys.stdout)
        started = _start(llm, task)
        for request in started.requests:
            show_answer(request.stream(llm))
        show("\n", sys.stdout)
        summary.note_result(task, started.result(), "answered")
    return llm.stats().generated_tokens / (time.perf_counter() - began)


def _answer(
    llm: LLM,
    tasks: Iterator[Task],
    more_is_ready: Callable[[], bool],
    results: Results,
    summary: "Summary",
    expected_rows: int | None,
) -> float:
    """Keeps enough rows in the engine to fill its batches, and no other row in memory. Returns the tokens a second."""
    window, all_read = 4 * llm.options.max_num_seqs * len(llm.options.replicas()), False
    running: dict[Request, Started] = {}  # By each request that has not yet ended.
    ended: queue.SimpleQueue[Request] = queue.SimpleQueue()

    def write(started: Started) -> None:
        result = started.result()
        results.add(started.task, result, contexts_for(started.requests, llm.max_model_len))
        summary.note_result(started.task, result, "answered")
        progress.advance(1)

    def begin(task: Task) -> list[Request]:
        summary.note_row(task)
        if earlier := results.reuse(task, llm.max_model_len):
            summary.note_result(task, earlier, "reused")
            progress.advance(1)
            return []
        started = _start(llm, task)
        for request in started.requests:
            running[request] = started
            for seq in request.sequences:
                seq.request_id = str(task.name)  # So that a trace names the row.
        if not started.requests:
            write(started)
        return started.requests

    with closing(Progress(lambda: llm.stats().generated_tokens, expected_rows, " rows")) as progress:
        while running or not all_read:
            arrivals: list[Request] = []
            while not all_read and len(running) < window and (not running or more_is_ready()):
                if task := next(tasks, None):
                    arrivals += begin(task)
                else:
                    all_read, progress.bar.total = True, summary.counts["rows"]
            if arrivals:
                llm.submit(arrivals, lambda request: ended.put(request) if request.done else None)
            for request in progress.take(ended) if running else ():
                owner = running.pop(request, None)
                if owner and not any(other in running for other in owner.requests):
                    write(owner)
    return progress.rate


def _start(llm: LLM, task: Task) -> Started:
    if task.batch_line:
        from minidist.serving.batch import batch_job  # Here, since it imports the server's models.

        defaults = llm.sampling_defaults | task.defaults
        return Started(task, *batch_job(llm, task.batch_line, defaults, task.position, task.row.line))
    try:
        params = with_defaults(llm.sampling_defaults, task.options)
        request = task.to_request(partial(llm.prepare, params=params), partial(llm.prepare_chat, params=params))
    except InvalidArgument as error:
        return Started(task, [], partial(_failure, task, str(error)))
    return Started(task, [request], lambda: _result(task, request.result()))


def _failure(task: Task, reason: str) -> Json:
    return task.identity | {"error": f"line {task.row.line}: {reason}"}


def _result(task: Task, output: RequestOutput) -> Json:
    if error := next((choice.error for choice in output.outputs if choice.error), None):
        return _failure(task, error)
    shape = task.options.get("structured_outputs") or {}
    is_json = shape.get("json") is not None or bool(shape.get("json_object"))
    first, *further = (_choice(choice, is_json) for choice in output.outputs)
    if output.prompt_logprobs is not None:
        first["prompt_logprobs"] = [position and _numbers(position) for position in output.prompt_logprobs]
    return task.identity | first | ({"choices": further} if further else {})


def _choice(choice: CompletionOutput, is_json: bool) -> Json:
    result: Json = {"text": choice.text}
    if is_json:
        # None for an answer that was cut short, even if that much is JSON: 12 may have been going to be 125.
        result["parsed"] = None
        with suppress(ValueError, RecursionError):
            result["parsed"] = json.loads(choice.text) if choice.finish_reason == "stop" else None
    if choice.reasoning:
        result["reasoning"] = choice.reasoning
    if choice.tool_calls:
        result["tool_calls"] = [dataclasses.asdict(call) for call in choice.tool_calls]
    result |= {"token_ids": choice.token_ids, "finish_reason": choice.finish_reason}
    if choice.logprobs is not None:
        result["logprobs"] = [_numbers(position) for position in choice.logprobs]
    return result


def _numbers(position: Logprobs) -> dict[int, float]:
    return {token: max(entry.logprob, IMPOSSIBLE) for token, entry in position.items()}


class Summary:
    """What became of the rows: a few warnings during the run, and one closing line."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.could_chat = False  # Whether the model has a chat template.
        self._ids = Occurrences()

    def note_row(self, task: Task) -> None:
        self.counts["rows"] += 1
        if task.is_blank:
            self._warn("blank", task, "has nothing in the columns that its prompt is made of.")
        if self._ids.add(digest(task.name)):
            self._warn("repeated", task, f"has the id {json.dumps(task.name):.80}, as an earlier row has.")

    def note_result(self, task: Task, result: Json, outcome: str) -> None:
        if error := result.get("error"):
            reason = str(error if isinstance(error, str) else error["message"]).partition(": ")[2]
            self._warn("failed", task, f"failed: {reason!r:.300}")
            return
        self.counts[outcome] += 1
        if cause := task.cut_by(result):
            self.counts[cause] += 1
        if self.could_chat and "prompt" in task.fields and result.get("token_ids") and not result["text"].strip():
            self.counts["silent"] += 1

    def closing_line(self, tokens_per_second: float) -> str:
        parts = [", ".join(f"{self.counts[name]:,} {name}" for name in ("answered", "reused", "failed"))]
        parts += [f"{self.counts[name]:,} {words}" for name, words in REMARKS.items() if self.counts[name]]
        parts += [f"{tokens_per_second:,.0f} tokens/s"] if tokens_per_second else []
        return "; ".join(parts) + "."

    def close(self) -> None:
        self._ids.close()

    def _warn(self, kind: str, task: Task, message: str) -> None:
        self.counts[kind] += 1
        if self.counts[kind] <= MAX_WARNINGS:
            log.warning("Line %d %s", task.row.line, message)
