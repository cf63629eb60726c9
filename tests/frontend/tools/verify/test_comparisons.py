"""The comparisons themselves: each accepts a right model and rejects a wrong one."""

import copy

import pytest
import torch

from tercet import CompletionOutput, Logprob, RequestOutput, SamplingParams
from tercet.testing import Reference, check_logprobs_close, check_outputs_equal
from tests.checkpoints import tiny_checkpoint

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")
PROMPTS = ["Once upon a time", "The quick brown fox jumps"]


def ranked(token, best, gap=1.0):
    entries = {
        id_: Logprob(-gap * place, place + 1, f"<x_{id_}>" if id_ > 90 else "w") for place, id_ in enumerate(best)
    }
    return {token: Logprob(-99, 99, "w")} | entries


def answer(*positions, text="text", prompt_best=None, gap=1.0):
    """Each position lists its best tokens, and the first is taken; or it is a pair of the one taken and that list."""
    pairs = [position if isinstance(position, tuple) else (position[0], position) for position in positions]
    output = CompletionOutput(0, text, [token for token, _ in pairs], [ranked(*pair, gap) for pair in pairs])
    scored = prompt_best and [None, ranked(2, prompt_best)]
    return [RequestOutput("", None, [1, 2], None, scored, 0, [output], True)]


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_each_comparison_rejects_a_wrong_model(family):
    reference = Reference(tiny_checkpoint(family))
    params = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=5)
    right = reference.generate(PROMPTS, params)
    check_outputs_equal(right, reference.generate(PROMPTS, params), tolerance=1e-3)
    check_logprobs_close(right, reference.generate(PROMPTS, params), every_position=True)

    with torch.no_grad():  # the attention is taken away instead of added
        for name, weight in reference.model.named_parameters():
            if name.endswith(("o_proj.weight", ".o.weight")):
                weight.neg_()
    wrong = reference.generate(PROMPTS, params)
    for check in (check_outputs_equal, check_logprobs_close):
        with pytest.raises(AssertionError):
            check(right, wrong)


def test_the_reference_refuses_what_it_would_ignore():
    with pytest.raises(ValueError, match="top_p"):
        Reference(tiny_checkpoint("llama")).generate("a", SamplingParams(top_p=0.5))


@pytest.mark.parametrize(
    ("other", "options", "cause"),
    [
        (answer([1, 2], [4, 3]), {}, "token 1: expected 3 but got 4"),
        (answer([1, 2], [4, 3]), {"tie": 0.5}, "token 1: expected 3 but got 4"),
        (answer([1, 2]), {}, "expected 2 tokens but got 1"),
        (answer([1, 2], [3, 4], text="other"), {}, "the text is not"),
        (answer([1, 2], (3, [4, 3])), {"tolerance": 0.5}, "expected a logprob"),
        (answer([1, 2], [3, 4], prompt_best=[2]), {"tolerance": 0.5}, "only one side"),
        ([], {}, "1 results and 0"),
    ],
)
def test_equal_rejects(other, options, cause):
    with pytest.raises(AssertionError, match=cause):
        check_outputs_equal(answer([1, 2], [3, 4]), other, **options)


def test_equal_checks_prompts_and_scores_and_warns_of_a_tie():
    with pytest.warns(UserWarning, match="A tie"):
        check_outputs_equal(answer([1, 2], gap=1e-5), answer([2, 1], gap=1e-5), tie=1e-4)
    ours = answer([1])
    ours[0].outputs[0].score = -1.0
    theirs = copy.deepcopy(ours)
    theirs[0].outputs[0].score = -1.1
    with pytest.raises(AssertionError, match="score"):
        check_outputs_equal(ours, theirs, tolerance=1e-3)
    theirs[0].prompt_token_ids = [2]
    with pytest.raises(AssertionError, match="prompts' ids"):
        check_outputs_equal(ours, theirs)


def test_close_ends_at_the_first_difference():
    with pytest.warns(UserWarning, match="within the top 2"):
        check_logprobs_close(answer([1, 2], [3, 4]), answer([2, 1], [8, 9], [7]), top_k=2)
    for other in (answer([2, 5, 1]), answer([5, 1])):  # each direction counts
        with pytest.raises(AssertionError, match="not in the other's"):
            check_logprobs_close(answer([1, 2, 5]), other, top_k=2)
    with pytest.raises(AssertionError, match="expected 2 tokens"):
        check_logprobs_close(answer([1], [3]), answer([1]))
    with pytest.warns(UserWarning, match="the text is not"):
        check_logprobs_close(answer([1]), answer([1], text="other"))


def test_close_at_every_position():
    pair = answer([1, 2]), answer((1, [5, 6]))
    check_logprobs_close(*pair)
    with pytest.raises(AssertionError):
        check_logprobs_close(*pair, every_position=True)


def test_close_skips_leading_tokens():
    check_logprobs_close(answer([8], [1]), answer([9], [1]), skip_tokens=1)
    check_logprobs_close(answer([8], [1]), answer([1]), skip_tokens=(1, 0))


def test_close_goes_on_past_exempt_tokens():
    with pytest.warns(UserWarning, match="exempt"):
        check_logprobs_close(answer([91], [1]), answer([92], [1]), exempt="<x_.*>")
        for other in (answer([92], [2]), answer([5], [1])):
            with pytest.raises(AssertionError):
                check_logprobs_close(answer([91], [1]), other, exempt="<x_.*>")


def test_close_needs_the_same_prompt_logprobs():
    ours = answer([1], prompt_best=[5, 6, 7])
    check_logprobs_close(ours, answer([1], prompt_best=[6, 5, 8]), top_k=2)
    for other, cause in [(answer([1]), "only one side"), (answer([1], prompt_best=[5, 7, 6]), "top 2")]:
        with pytest.raises(AssertionError, match=cause):
            check_logprobs_close(ours, other, top_k=2)
