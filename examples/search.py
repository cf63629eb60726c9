"""Find the passages that answer a question: a quick search by embeddings, and then a reranker for the best few."""

import sys

import numpy as np

from tercet import LLM

PASSAGES = [
    "The harbour museum is open from Tuesday to Sunday, and entry is free for children.",
    "The first ferry leaves for the island at 6:40, and the last one returns at 21:15.",
    "Ferry tickets are sold at the pier. Bicycles travel free of charge.",
    "The island has a lighthouse, two beaches and a colony of seals.",
    "Buses to the railway station stop at the market every twenty minutes.",
    "The smokehouse on the quay sells herring, mackerel and eel.",
]
question = " ".join(sys.argv[1:]) or "How early can I get a boat to the island?"

with LLM("sentence-transformers/all-MiniLM-L6-v2") as embedder:
    index = np.array([result.outputs.embedding for result in embedder.embed(PASSAGES, prompt_name="document")])
    (query,) = embedder.embed(question, prompt_name="query")

# This model's embeddings have the length 1, so a product of two is their cosine.
nearest = [PASSAGES[place] for place in np.argsort(-index @ query.outputs.embedding)[:3]]

with LLM("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
    scores = [result.outputs.score for result in reranker.score(question, nearest)]

for score, passage in sorted(zip(scores, nearest, strict=True), reverse=True):
    print(f"{score:6.2f}  {passage}")
