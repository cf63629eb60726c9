"""OpenAI's chat messages to the text and images of a prompt, in whatever template the model has.

Tercet learns what a template accepts by rendering test messages with it. A history is rendered with
a mark for each text, and the mildest repairs are added until every mark comes out. A repair depends
only on the history's shape, so a growing chat keeps the beginning of its prompt.

`shield.py` keeps callers' text from becoming control tokens. transformers'
`sanitize_control_tokens` is not used, because it leaves out the keys of objects and tokens that are
split between two texts, and it tokenises the whole chat on every turn.
"""

from tercet.frontend.inputs.chat.conversation import Messages, user_message

__all__ = ["Messages", "user_message"]
