"""Reasoning and tool calls in a chat reply: reading them, and constraining them.

One table, `inputs/chat/syntax.py`, serves to recognise a family's template, to write its calls, to
parse them and to build the grammars that force them. transformers' response parser is not used,
because it needs a description that most checkpoints lack, and gives a call's arguments only when
the call ends.
"""
