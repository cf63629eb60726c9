"""An encoder-decoder, with beams."""

from tercet import LLM, SamplingParams

article = (
    "The city council voted on Tuesday to build a new bridge over the river. The old bridge was closed last winter "
    "after engineers found cracks in its piers, and traffic has since been sent on a detour of twelve kilometres."
)

with LLM("google/flan-t5-small") as llm:
    params = SamplingParams(use_beam_search=True, best_of=4, n=2, max_tokens=30)
    for output in llm.generate(f"summarize: {article}", params)[0].outputs:
        print(f"{output.score:.2f} {output.text}")
