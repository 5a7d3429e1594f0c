"""N-gram lookup against no speculation, on real text, in the cases where it has least to gain."""

import argparse
import pydoc_data.topics
from contextlib import ExitStack, closing
from itertools import zip_longest
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from benchmarks import texts
from benchmarks.harness import MODEL, Runner, machine, table
from benchmarks.workloads import Request

WARM = {"temperature": 1, "seed": 0}  # With a seed, both engines generate the same text.


class Case(NamedTuple):
    options: dict[str, Any]
    sampling: dict[str, Any] = WARM
    batch: int = 1
    context_characters: int = 0
    max_tokens: int = 96


CASES = {
    "greedy": Case({}, {"temperature": 0}),
    "temperature 1": Case({}),
    "a grammar": Case({}, WARM | {"structured_outputs": {"regex": "[A-Za-z ,.]{2000}"}}),
    "a long context": Case({}, context_characters=8000),
    "4 streams": Case({}, batch=4),
    "48 streams": Case({}, batch=48, max_tokens=16),
    "int8": Case({"quantization": "int8"}),
    "int4": Case({"quantization": "int4"}),
    "transformers' class": Case({"model_impl": "transformers"}),
    "TP 2": Case({"tensor_parallel_size": 2}),
    "PP 2": Case({"pipeline_parallel_size": 2}),
    "a split": Case({"prefill": "tp=1", "decode": "tp=1"}),
}


def speed_up(model: str, case: Case, rounds: int) -> float:
    tokenizer = AutoTokenizer.from_pretrained(model)
    context = pydoc_data.topics.topics["types"][: case.context_characters]

    def requests(round_: int, max_tokens: int) -> list[Request]:
        questions = [texts.ANSWER[(round_ + i) % len(texts.ANSWER)] for i in range(case.batch)]
        chats = [[{"role": "user", "content": f"{context}\n\n{i + 1}. {each}"}] for i, each in enumerate(questions)]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        return [Request(prompt, max_tokens) for prompt in prompts]

    with ExitStack() as stack:
        options = {"model": model, "sampling": case.sampling, **case.options}
        runners = [
            stack.enter_context(closing(Runner("minidist", speculative_config={"method": method}, **options)))
            for method in ("none", "ngram")
        ]
        for runner in runners:  # The context is now in the prefix cache, so the decodes are what is timed.
            runner.seconds(requests(0, 4))
        laps = []
        for round_ in range(rounds):
            laps += zip_longest(*(runner.turns(requests(round_, case.max_tokens)) for runner in runners), fillvalue=0)
    without, with_lookup = map(sum, zip(*laps, strict=True))
    return without / with_lookup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{arguments.model} on {machine()}\n")
    rows = ([name, f"{speed_up(arguments.model, CASES[name], arguments.rounds):.2f}x"] for name in arguments.cases)
    table(["Case", "Lookup's speed, as a multiple of no speculation's"], rows)


if __name__ == "__main__":
    main()
