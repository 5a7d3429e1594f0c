"""Output tokens a second of minidist, transformers, vLLM and llama.cpp, on the same workloads, interleaved."""

import argparse
import math
import statistics
import sys
from contextlib import ExitStack, closing

import torch

from benchmarks import limits, workloads
from benchmarks.harness import MODEL, Runner, compare, default_dtype, machine, ratio, table
from minidist.common.flags import flag
from minidist.common.options import EngineOptions
from minidist.model.loading.files import find_model

NO_LOOKUP = {"speculative_config": {"method": "none"}}
OURS = {
    "minidist": {},
    "no-lookup": NO_LOOKUP,
    **{name: NO_LOOKUP | {"quantization": name} for name in ("int8", "int4", "fp8")},
    "draft": {"speculative_config": {"model": MODEL, "num_speculative_tokens": 3}},
}
VLLM_LOOKUP = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2, "prompt_lookup_max": 4}
VLLM = {"vllm": {}, "vllm-lookup": {"speculative_config": VLLM_LOOKUP}}
LLAMA = ("F16", "Q8_0", "Q4_0")
ENGINES = (*OURS, "baseline", "transformers", *VLLM, *LLAMA)
PAIRS = (
    *(("minidist", peer) for peer in ("baseline", "no-lookup", *VLLM)),
    *(("no-lookup", peer) for peer in ("baseline", "transformers", "vllm", "F16")),
    *((ours, "no-lookup") for ours in ("int8", "int4", "fp8")),
    ("draft", "minidist"),
    ("int8", "Q8_0"),
    ("int4", "Q4_0"),
)
LLAMA_SLOTS = {"few": 8, "chat": 48, "long": 4, "prefix": 4}  # Its best: fewer slots reuse more of a prefix.


def start(engine: str, arguments: argparse.Namespace, dtype: str, workload: str = "") -> Runner:
    model, pool = arguments.model, arguments.pool_gib
    if engine == "transformers":
        return Runner("transformers", model=model, dtype=dtype)
    if engine in VLLM:
        env = {"VLLM_CPU_KVCACHE_SPACE": str(math.ceil(pool)), "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        env["VLLM_CPU_OMP_THREADS_BIND"] = f"0-{torch.get_num_threads() - 1}"
        files = find_model(model, EngineOptions())
        files.fetch_weights()
        return Runner("vllm", arguments.vllm_python, env, model=str(files.folder), dtype=dtype, **VLLM[engine])
    if engine in LLAMA:
        context = 2048 if workload in workloads.FOR_LARGE_MODELS else 32768
        files = {"server": arguments.llama_server, "gguf": arguments.gguf.format(engine)}
        return Runner("llama_cpp", slots=LLAMA_SLOTS.get(workload, 1), context=context, **files)
    env = {"PYTHONPATH": arguments.baseline} if engine == "baseline" else {}
    return Runner("minidist", env=env, model=model, kv_cache_size=pool, touch=True, **OURS.get(engine, {}))


def installed(arguments: argparse.Namespace) -> list[str]:
    needs = {"baseline": ["baseline"]} | {engine: ["vllm_python"] for engine in VLLM}
    needs |= {engine: ["llama_server", "gguf"] for engine in LLAMA}
    engines = []
    for engine in arguments.engines:
        if missing := [flag(name) for name in needs.get(engine, ()) if not getattr(arguments, name)]:
            print(f"Skipping {engine}: give {' and '.join(missing)}.", file=sys.stderr)
        else:
            engines.append(engine)
    return engines


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL)
    add("--engines", nargs="+", choices=ENGINES, default=["minidist", "no-lookup", "int8", "vllm", "Q8_0"])
    add("--workloads", nargs="+", choices=workloads.NAMES + workloads.FOR_LARGE_MODELS, default=workloads.NAMES)
    add("--seed", type=int, default=0)
    add("--rounds", type=int, default=3)
    add("--pool-gib", type=float, default=3, help="Each engine's KV pool. All engines are in memory at once.")
    add("--baseline", help="The folder of another checkout of minidist.")
    add("--vllm-python", help="The Python of an environment that has vLLM's CPU build.")
    add("--llama-server", help="llama.cpp's server, built for this machine.")
    add("--gguf", help="The model as GGUF files, with {} where the name has F16, Q8_0 or Q4_0.")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    engines, dtype = installed(arguments), default_dtype()
    bandwidth, flops = limits.measure(getattr(torch, dtype))
    print(f"{arguments.model} on {machine()}: {bandwidth / 1e9:.0f} GB/s, {flops / 1e9:.0f} GFLOP/s\n")
    rates = {}
    with ExitStack() as lasting:
        started = {}
        for engine in (engine for engine in engines if engine not in LLAMA):
            started[engine] = lasting.enter_context(closing(start(engine, arguments, dtype)))
            started[engine].seconds(workloads.warm_up("one"))  # One loads at a time, or they might not fit.
        for name in arguments.workloads:
            with ExitStack() as passing:  # llama.cpp is started for each workload, with the slots that suit it.
                runners = {
                    e: started.get(e) or passing.enter_context(closing(start(e, arguments, dtype, name)))
                    for e in engines
                }
                rates[name] = compare(runners, name, arguments.seed, arguments.rounds)

    rows = [[e, *(f"{statistics.median(r[e]):.1f}" for r in rates.values())] for e in engines]
    for ours, theirs in PAIRS:
        if ours in engines and theirs in engines:
            ratios = (f"{ratio(r[ours], r[theirs]):.2f}x" for r in rates.values())
            rows.append([f"{ours} / {theirs}", *ratios])
    table(["Output tokens/s", *rates], rows)


if __name__ == "__main__":
    main()
