"""From prompts, chats and pictures to the token ids and pixels of a request."""
