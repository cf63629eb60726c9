"""Switching a model's reasoning, leaving room for it before a constraint, and bounding it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from tercet.core.protocol.params import TokenParams
from tercet.frontend.inputs.chat.lark import LarkWriter, without
from tercet.frontend.inputs.chat.syntax import THINK, ReasoningSyntax

TAIL = 256  # characters at a prompt's end, in which its last tag lies
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
NO_EFFORT = ("none", "no_think")  # the words of templates in which an effort turns reasoning off


def with_thinking_switch(variables: Mapping[str, Any]) -> dict[str, Any]:
    """A template's variables, in which an effort also says whether to think, unless `enable_thinking` does."""
    effort = variables.get("reasoning_effort")
    if not isinstance(effort, str):
        return dict(variables)
    return {"enable_thinking": effort not in NO_EFFORT, **variables}


def nearest_effort(effort: str, taken: Sequence[str]) -> str:
    """Of two that are as near, the higher."""
    return min(reversed(taken), key=lambda other: abs(EFFORTS.index(other) - EFFORTS.index(effort)), default=effort)


def reasoning_state(prompt: str, syntax: ReasoningSyntax) -> Literal["open", "possible", "over"]:
    """A template may begin the reasoning for the model, or write an empty one to turn it off."""
    tail = prompt[-TAIL:].rstrip()
    if tail.endswith(syntax.start):
        return "open"
    last_mark = syntax.answer_start if syntax.framing else syntax.end  # Harmony's end also begins every reply
    return "over" if last_mark and tail.endswith(last_mark) else "possible"


def reasoning_of(params: TokenParams, own: ReasoningSyntax | None) -> ReasoningSyntax | None:
    """What a request's tags name, or else the template's reasoning, or else what the request's budget implies."""
    if (tags := params.reasoning_tags) and (own is None or tags != [own.start, own.end]):
        return ReasoningSyntax(tags[0], tags[1])
    return own or (None if params.thinking_token_budget is None else THINK)


def allow_reasoning(params: TokenParams, prompt: str, syntax: ReasoningSyntax, added_tokens: Mapping[str, int]) -> None:
    """Change `params`, so that their budget knows the tags, and their constraint starts after the reasoning."""
    state = reasoning_state(prompt, syntax)
    if state == "over":
        params.thinking_token_budget = None
        return
    if params.thinking_token_budget is not None:
        params.reasoning_tags = [syntax.start, syntax.end]
    if params.structured_outputs and not params.structured_outputs.get("prefix"):
        lark = LarkWriter(added_tokens)
        thought = f"{lark.until(without(syntax.end), syntax.end)} /\\n{{1,2}}/?"
        if state == "possible":
            thought = f"({lark.literal(syntax.start)} {thought})?"
        prefix = lark.grammar(f"{thought} {lark.literal(syntax.answer_start)}")
        params.structured_outputs = params.structured_outputs | {"prefix": prefix}
