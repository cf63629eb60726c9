import random

import pytest

from tercet.core.protocol.params import SamplingParams
from tercet.frontend.api.replies.tokens import ReplyTokens
from tests.frontend.scripted import scripted_engine


@pytest.mark.parametrize("tokenizer", ["tiny", "llama2"])
def test_the_bytes_join_to_the_text_whatever_is_generated(tokenizer):
    engine, core = scripted_engine(tokenizer)
    rng, stopped = random.Random(tokenizer), 0
    words = [engine.tokenize(word, False) for word in ("hello", " hello", "é", "猫", "abcd", " a")]
    for place in range(300):
        ids = [id_ for _ in range(8) for id_ in rng.choice([*words, [rng.randrange(3, 259)]])]
        stop = rng.sample(["ll", "o a", "é猫", "bc", "\ufffd", "do"], rng.randrange(3))
        params = SamplingParams(logprobs=0, stop=stop, include_stop_str_in_output=rng.random() < 0.3)
        request = engine.prepare(rng.choice(["a", [1]]), params)
        stream, pairing, tokens = engine.submit(request), ReplyTokens(engine.vocabulary, request), []
        reader = iter(stream)
        for id_ in ids:
            core.emit([id_], request=place)
            if core.aborts:
                break
            tokens += pairing.take(next(reader).outputs[0])
        core.finish(request=place)
        tokens += [token for delta in reader for token in pairing.take(delta.outputs[0])]
        whole = stream.result().outputs[0]
        assert b"".join(token.data for token in tokens).decode(errors="replace") == whole.text, (ids, params)
        assert [token.token_id for token in tokens] == whole.token_ids
        stopped += whole.finish_reason == "stop"
        core.aborts.clear()
    assert 50 < stopped < 250
