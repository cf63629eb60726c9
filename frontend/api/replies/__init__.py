"""Reasoning and tool calls in a chat reply: reading them, and constraining them."""
