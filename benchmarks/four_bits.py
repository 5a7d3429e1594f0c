"""A 4-bit checkpoint against the model that it was made from: memory, and the speed of one stream."""

import argparse
import statistics
from contextlib import ExitStack, closing

from benchmarks.harness import LARGER_MODEL, Runner, compare, machine, ratio, table
from benchmarks.memory import empty_worker, resident
from minidist import LLM


def memory(model: str, empty: int) -> list[str]:
    with LLM(model, worker_processes=True) as llm:
        loaded, peak = (resident(llm, field) - empty for field in ("VmRSS", "VmHWM"))
        held, spec = llm.ranks()[0].ready.weight_bytes, llm.ranks()[0].assignment.spec
    in_16_bits = 2 * sum(spec.layer_parameters(layer) for layer in range(spec.num_layers))
    matrices = held - 2 * 2 * spec.embedding_parameters  # On x86, the embedding and the head are 16 bits each.
    sizes = [f"{size / 2**20:.0f} MiB" for size in (matrices, loaded, peak)]
    return [f"{sizes[0]} ({matrices / in_16_bits:.2f}x)", *sizes[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="The model in 4 bits, from tests/model/quantized/make.py.")
    parser.add_argument("--model", default=LARGER_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    models = {"default": arguments.model, "4 bits": arguments.folder}
    with ExitStack() as stack:
        runners = {name: stack.enter_context(closing(Runner("minidist", model=m))) for name, m in models.items()}
        rates = compare(runners, "one", seed=0, rounds=arguments.rounds)
    empty = empty_worker()
    rows = [
        [name, *memory(models[name], empty), f"{statistics.median(own):.1f} ({ratio(own, rates['default']):.2f}x)"]
        for name, own in rates.items()
    ]
    print(f"{arguments.model} on {machine()}\n")
    table(["", "Layers' matrices", "Resident", "Peak while loading", "1 stream, tokens/s"], rows)


if __name__ == "__main__":
    main()
