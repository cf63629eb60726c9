"""Several conversations at once."""

from tercet import LLM, SamplingParams

questions = ["What is the capital of France?", "Name a planet with rings.", "What do bees make?"]

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    conversations = [[{"role": "user", "content": question}] for question in questions]
    for result in llm.chat(conversations, SamplingParams(temperature=0, max_tokens=24)):
        print(result.outputs[0].text)
