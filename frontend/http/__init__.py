"""The HTTP server. `config` and `openai` import no web framework."""
