"""On a GPU, with random weights of real shapes: minidist against transformers and the card's bandwidth. No network."""

import argparse
from contextlib import closing
from pathlib import Path

import torch

from benchmarks import limits, workloads
from benchmarks.harness import Runner, table
from minidist.model.architectures import describe
from minidist.model.files import read_config
from minidist.ops.hardware import pick_device, pick_dtype

SHAPES = Path(__file__).parents[1] / "examples/models"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", default=[str(SHAPES / name) for name in ("llama-3.2-1b", "llama-3.1-8b")]
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only checks that this runs.")
    arguments = parser.parse_args()
    try:
        device = pick_device(arguments.device, 0)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    dtype = pick_dtype("auto", device, None)
    bandwidth, flops = limits.measure(dtype, arguments.device)
    torch.cuda.empty_cache()
    card = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{card}, {dtype}, torch {torch.__version__}: {bandwidth / 1e9:.0f} GB/s, {flops / 1e12:.1f} TFLOP/s\n")

    single, chat, rows = workloads.make("single", 0), workloads.make("chat", 0), []
    for model in arguments.models:
        common = {"model": model, "device": arguments.device, "dtype": str(dtype).removeprefix("torch.")}
        with closing(Runner("minidist", load_format="dummy", max_model_len=4096, **common)) as ours:
            ours.seconds(workloads.make("single", 1)), ours.seconds(workloads.make("chat", 1))  # These capture graphs.
            single_rate, chat_rate = ours.rate(single), ours.rate(chat)
        with closing(
            Runner("transformers", dummy=True, batch_size=len(chat), **common)
        ) as theirs:  # One batch suits a GPU.
            theirs.seconds(workloads.warm_up("chat"))
            their_rate = theirs.rate(chat)
        limit = single[0].max_tokens / limits.least_seconds(
            describe(read_config(Path(model))), single, dtype.itemsize, bandwidth, flops
        )
        rows.append(
            [
                Path(model).name,
                f"{single_rate:.0f}",
                f"{single_rate / limit:.0%}",
                f"{chat_rate:.0f}",
                f"{chat_rate / their_rate:.1f}x",
            ]
        )
    table(["Shape", "single, tokens/s", "Share of the limit", "chat, tokens/s", "Against transformers"], rows)


if __name__ == "__main__":
    main()
