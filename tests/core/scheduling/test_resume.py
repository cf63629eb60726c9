"""A request that another core began goes on as if nothing had happened."""

import pytest
from msgspec.structs import replace

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import Resume, SampleSoFar
from tests.core import scripted
from tests.core.scripted import make_info
from tests.core.simulation import Simulation, request

PROMPT = [1, 2, 3, 4, 5] * 4
STYLES = [{}, {"n": 3}, {"n": 2, "mirostat_mode": 2}, {"n": 2, "prompt_logprobs": 0}, {"n": 2, "use_beam_search": True}]


@pytest.mark.parametrize("kind", [{}, scripted.WINDOWS, scripted.HYBRID], ids=["plain", "windows", "hybrid"])
@pytest.mark.parametrize("style", STYLES, ids=str)
def test_a_request_can_move_after_any_step(kind, style):
    info, asked = make_info(max_num_batched_tokens=8, **kind), request(0, PROMPT, max_tokens=12, seed=1, **style)
    whole = Simulation(info).run(asked)[0]
    first = Simulation(info)
    first.add(asked)
    while not (had := first.heard[0]).finished:
        samples = [
            SampleSoFar(index, [token for token, _ in had.tokens.get(index, [])], had.sampler_states.get(index))
            for index in range(style.get("n", 1))
            if index not in had.endings and "use_beam_search" not in style
        ]
        rest = Simulation(info).run(replace(asked, resume=Resume(samples, len(had.scores))))[0]
        assert {index: had.tokens.get(index, []) + rest.tokens.get(index, []) for index in whole.tokens} == whole.tokens
        assert (had.scores + rest.scores, had.endings | rest.endings) == (whole.scores, whole.endings)
        first.advance()


@pytest.mark.parametrize(
    ("resume", "style", "cause"),
    [
        (Resume([SampleSoFar(1, [])]), {}, "distinct indexes"),
        (Resume([SampleSoFar(0, [])] * 2), {"n": 2}, "distinct indexes"),
        (Resume([SampleSoFar(0, [99])]), {}, "the id 99"),
        (Resume([SampleSoFar(0, [1] * 4)]), {}, "already has max_tokens"),
        (Resume([SampleSoFar(0, [1])]), {"use_beam_search": True}, "begins anew"),
        (Resume([SampleSoFar(0, [1])], 3), {"prompt_logprobs": 0}, "not all the prompt logprobs"),
        (Resume([], 20), {"prompt_logprobs": 0}, "more prompt logprobs"),
    ],
)
def test_progress_that_cannot_be_is_refused(resume, style, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        Simulation().add(replace(request(0, PROMPT, max_tokens=4, **style), resume=resume))
