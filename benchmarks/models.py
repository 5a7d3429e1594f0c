"""Output tokens a second of the two other kinds of model: one with recurrent layers, and one in transformers' class.

recurrent: random weights in Qwen3.5-0.8B's shape, in our decoder against transformers alone.
through-transformers: SmolLM2-135M with `model_impl="transformers"`, against our own decoder.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack, closing

from transformers import Qwen3_5TextConfig

from benchmarks import workloads
from benchmarks.harness import MODEL, Runner, compare, default_dtype, machine, ratio, table

QWEN3_5 = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
NO_DRAFTS = {"speculative_config": {"method": "none"}}
WORKLOADS = {"recurrent": ["one", "few"], "through-transformers": ["single", "few"]}


def start(comparison: str, folder: str) -> dict[str, Runner]:
    """The engine that is measured, and then the one that it is measured against."""
    if comparison == "through-transformers":
        return {
            "through transformers": Runner("minidist", model=MODEL, model_impl="transformers", **NO_DRAFTS),
            "our decoder": Runner("minidist", model=MODEL, **NO_DRAFTS),
        }
    Qwen3_5TextConfig(**QWEN3_5).save_pretrained(folder)
    return {
        "minidist": Runner("minidist", model=folder, load_format="dummy", **NO_DRAFTS),
        "transformers": Runner("transformers", model=folder, dtype=default_dtype(), dummy=True),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparison", choices=WORKLOADS)
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES + workloads.FOR_LARGE_MODELS)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        runners = start(arguments.comparison, folder)
        for runner in runners.values():
            stack.enter_context(closing(runner))
        names = arguments.workloads or WORKLOADS[arguments.comparison]
        rates = [compare(runners, name, arguments.seed, arguments.rounds) for name in names]
    print(f"On {machine()}\n")
    rows = [[label, *(f"{statistics.median(rate[label]):.1f}" for rate in rates)] for label in runners]
    rows.append([" / ".join(runners), *(f"{ratio(*rate.values()):.2f}x" for rate in rates)])
    table(["Output tokens/s", *names], rows)


if __name__ == "__main__":
    main()
