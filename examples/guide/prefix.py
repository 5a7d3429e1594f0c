"""Two questions after one long preamble."""

from minidist import LLM, SamplingParams

preamble = "You are a careful assistant who answers in a few words and never guesses. " * 40
with LLM() as llm:
    for question in ("What is 2 + 2?", "What colour is the sky?"):
        (result,) = llm.generate(preamble + question, SamplingParams(max_tokens=1), use_tqdm=False)
        when = dict(result.events)
        cached = f"{result.num_cached_tokens} of {len(result.prompt_token_ids)} tokens cached"
        print(f"{cached}, first token after {1e3 * (when['prefill_end'] - when['queued']):.0f} ms")
