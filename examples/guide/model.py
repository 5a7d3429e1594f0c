"""Our decoder beside transformers', on one sentence. Give another model's name as the argument."""

import sys

import torch
from transformers import AutoModelForCausalLM

from minidist import LLM, SamplingParams

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with LLM(name, dtype="float32") as llm:
    (result,) = llm.generate(
        "The quick brown fox jumps", SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False
    )

ids = result.prompt_token_ids
with torch.no_grad():
    reference = (
        AutoModelForCausalLM.from_pretrained(name, dtype="float32")(torch.tensor([ids])).logits[0].log_softmax(-1)
    )
print("token  minidist  transformers")
for position, token in enumerate(ids[1:], 1):
    print(f"{token:5}  {result.prompt_logprobs[position][token].logprob:8.4f}  {reference[position - 1, token]:8.4f}")
