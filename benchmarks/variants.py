"""The chat workload in other layouts, over HTTP, with sampling and with a schema, against one greedy process."""

import argparse
import statistics
from contextlib import ExitStack, closing

from benchmarks.harness import MODEL, Runner, compare, machine, ratio, table

SAMPLING = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}
# The list is too long to finish, so each request runs to its max_tokens and both sides make the same number of tokens.
# The values are bounded, so that the output keeps moving through the schema instead of resting in one long string.
PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["buyer", "seller", "broker"]},
    "active": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
}
RECORD = {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False}
SCHEMA = {"type": "array", "items": RECORD, "minItems": 100}
VARIANTS = {
    "schema": ("minidist", {"sampling": {"temperature": 0, "structured_outputs": {"json": SCHEMA}}}),
    "sampling": ("minidist", {"sampling": SAMPLING}),
    "http": ("minidist_server", {}),
    "dp2": ("minidist", {"data_parallel_size": 2}),
    "tp2": ("minidist", {"tensor_parallel_size": 2}),
    "pp2": ("minidist", {"pipeline_parallel_size": 2}),
    "split": ("minidist", {"prefill": "tp=1", "decode": "tp=1"}),
    "plain-ops": ("minidist", {"env": {"MINIDIST_PLAIN_OPS": "1"}}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS)[:-1])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chosen = {"one process": ("minidist", {})} | {name: VARIANTS[name] for name in arguments.variants}
    common = {"model": arguments.model, "speculative_config": {"method": "none"}}
    with ExitStack() as stack:
        runners = {n: stack.enter_context(closing(Runner(kind, **common, **o))) for n, (kind, o) in chosen.items()}
        rates = compare(runners, "chat", arguments.seed, arguments.rounds)
    print(f"{arguments.model} on {machine()}\n")
    rows = [
        [name, f"{statistics.median(own):.0f}", f"{ratio(own, rates['one process']):.2f}x"]
        for name, own in rates.items()
    ]
    table(["Chat workload", "tokens/s", "Against one process"], rows)


if __name__ == "__main__":
    main()
