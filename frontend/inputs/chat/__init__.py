"""OpenAI's chat messages to the text and images of a prompt, in whatever template the model has."""

from tercet.frontend.inputs.chat.messages import Messages, user_message

__all__ = ["Messages", "user_message"]
