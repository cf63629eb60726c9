"""The HTTP server. Its `config` imports no web framework, so that `--help` stays quick."""
