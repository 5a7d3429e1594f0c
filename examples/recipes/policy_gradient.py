"""Teach a model to write in capitals. The engine samples, peft trains a LoRA adapter, and the adapter goes back.

python examples/recipes/policy_gradient.py
"""

import tempfile

import peft
import torch
from transformers import AutoModelForCausalLM

from minidist import LLM, SamplingParams

PROMPT = "The sign on the door said:"
# Answers of one length need no padding. logprobs=0 asks for the log-probability of each token that was sampled.
PARAMS = SamplingParams(n=16, temperature=1.1, max_tokens=8, ignore_eos=True, logprobs=0)


def reward(text):
    return sum(character.isupper() for character in text) / max(len(text), 1)


def sampler_logprobs(result):
    """[answers, tokens]"""
    answers = [zip(choice.token_ids, choice.logprobs, strict=True) for choice in result.outputs]
    return torch.tensor([[entries[token].logprob for token, entries in answer] for answer in answers])


def trainer_logprobs(policy, result):
    """The same, with a gradient."""
    ids = torch.tensor([result.prompt_token_ids + choice.token_ids for choice in result.outputs])
    logits = policy(ids[:, :-1], logits_to_keep=PARAMS.max_tokens).logits / PARAMS.temperature
    return logits.log_softmax(-1).gather(-1, ids[:, -PARAMS.max_tokens :, None])[..., 0]


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", steps=12, learning_rate=4e-4, dtype="float32", tolerance=1e-3):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    policy = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.Adam(policy.parameters(), lr=learning_rate)
    # Sample with no top-k or penalty of the checkpoint's, and report log-probabilities at the temperature.
    options = {"generation_config": "none", "logprobs_mode": "processed_logprobs", "dtype": dtype, "seed": 0}
    history = []
    with LLM(model, **options) as llm, tempfile.TemporaryDirectory() as folder:
        for step in range(steps):
            (result,) = llm.generate(PROMPT, PARAMS, use_tqdm=False)
            rewards = torch.tensor([reward(choice.text) for choice in result.outputs])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

            logprobs = trainer_logprobs(policy, result)
            gap = (logprobs - sampler_logprobs(result)).abs().max().item()
            assert gap < tolerance, f"The sampler is {gap:.2g} nats from the trainer, so this is not its policy."
            optimizer.zero_grad()
            (-advantages * logprobs.sum(1)).mean().backward()  # Answers above the mean become likelier.
            optimizer.step()

            policy.save_pretrained(folder, save_embedding_layers=False)
            llm.update_weights(folder)
            history.append(rewards.mean().item())
            print(f"step {step:2}  reward {history[-1]:.2f}  gap {gap:.1e}  {result.outputs[0].text!r}")
    return history


if __name__ == "__main__":
    main()
