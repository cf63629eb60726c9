"""What both engines are asked to do. This runs in vLLM's environment too, so it imports nothing of Tercet."""

import random
from typing import NamedTuple

GREEDY = {"temperature": 0}
FIRST_TOKEN_ID = 5  # those before it may be special


class Load(NamedTuple):
    requests: int
    prompt_tokens: int  # of each request's own
    output_tokens: int
    settings: dict = GREEDY
    shared_tokens: int = 0  # that all prompts begin with

    @property
    def samples(self):
        return self.requests * self.settings.get("n", 1)

    @property
    def counted_tokens(self):
        """The output's, unless there is only a prompt to read."""
        if self.output_tokens == 1:
            return self.requests * self.prompt_tokens
        return self.samples * self.output_tokens

    def prompts(self, vocab_size, seed):
        """Each seed gives prompts that no cache holds yet."""
        rng = random.Random(seed)
        ids = range(FIRST_TOKEN_ID, vocab_size)
        shared = rng.choices(ids, k=self.shared_tokens)
        return [shared + rng.choices(ids, k=self.prompt_tokens) for _ in range(self.requests)]

    def shrunk(self):
        return self._replace(
            requests=min(self.requests, 2),
            prompt_tokens=min(self.prompt_tokens, 40),
            output_tokens=min(self.output_tokens, 3),
            settings=self.settings | {"n": min(self.settings.get("n", 1), 2)},
            shared_tokens=min(self.shared_tokens, 40),
        )


WORKLOADS = {
    "single": Load(1, 32, 256),
    "eight": Load(8, 32, 192),
    "sixty-four": Load(64, 32, 192),
    "crowd": Load(512, 128, 128),
    "sampled": Load(256, 128, 128, {"temperature": 0.7, "top_p": 0.9}),
    "documents": Load(32, 2048, 32),
    "long": Load(1, 32_000, 1),
    "prefix": Load(128, 32, 64, shared_tokens=8192),
    "rollouts": Load(16, 1024, 128, {"temperature": 1, "n": 16, "logprobs": 0}),
}
AGREEMENT = Load(32, 200, 1)  # not timed: it shows that the engines compute the same model
