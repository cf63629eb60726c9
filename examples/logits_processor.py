"""A lipogram: a closure that runs in the worker, and bans every token with an "e"."""

from tercet import LLM, SamplingParams

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    banned = [id_ for token, id_ in llm.get_tokenizer().get_vocab().items() if "e" in token.lower()]

    def without_e(output_ids, logits):
        logits[banned] = float("-inf")
        return logits

    params = SamplingParams(temperature=0, max_tokens=24, logits_processors=[without_e])
    print(llm.generate("The capital of France is", params)[0].outputs[0].text)
