"""Tercet as a stage of a Ray Data pipeline. It needs `pip install 'ray[data]'`.

python examples/ray_data.py [MODEL]
"""

import sys

import ray

from tercet import LLM, SamplingParams

PARAMS = SamplingParams(temperature=0, max_tokens=24)


class Answer:
    """Each of Ray's actors starts one engine, on the CPUs or the GPU that Ray gave it."""

    def __init__(self, model):
        self.llm = LLM(model)

    def __call__(self, batch):
        conversations = [[{"role": "user", "content": question}] for question in batch["question"]]
        return {**batch, "answer": [result.outputs[0].text for result in self.llm.chat(conversations, PARAMS)]}


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    questions = ["What is the capital of France?", "Name a planet with rings.", "What do bees make?"]
    answers = ray.data.from_items([{"question": question} for question in questions]).map_batches(
        Answer,
        fn_constructor_args=[model],
        batch_size=1024,  # an engine idles as each batch ends, so let a batch be several times max_num_seqs
        compute=ray.data.ActorPoolStrategy(size=1),  # the number of engines
        num_cpus=1,  # or num_gpus=1
    )
    for row in answers.iter_rows():
        print(row["question"], row["answer"])
