"""How each agent is pointed at a server, as docs/agents.md shows it, and the tools with which it reads files."""

import json
import os
import subprocess
from pathlib import Path

KEY = "dummy"
CONTEXT = 100_000
CODEX_CONFIG = """\
model_provider = "tercet"
model_context_window = {context}

[model_providers.tercet]
name = "Tercet"
base_url = "{url}/v1"
env_key = "TERCET_API_KEY"
"""


class Client:
    reads_pdf = True
    sends_files = True  # as parts of a result, and not as JSON text
    full_context_words = None  # what it prints instead, if it does not shorten its history by itself

    def __init__(self, packages: Path, home: Path, url: str, timeout: float):
        self.packages, self.home, self.url, self.timeout = packages, home, url, timeout

    def run(self, *command, **variables):
        """What it prints. It inherits no variable but the PATH, and so none of the user's keys or settings."""
        variables |= {"PATH": f"{self.packages}/node_modules/.bin:{os.environ['PATH']}"}
        variables |= {"HOME": str(self.home), "TMPDIR": str(self.home / "tmp")}
        (self.home / "tmp").mkdir(exist_ok=True)
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": self.timeout}
        done = subprocess.run(command, cwd=self.home / "project", env=variables, **options)
        return done.stdout + done.stderr


class ClaudeCode(Client):
    def ask(self, prompt):
        models = ["ANTHROPIC_MODEL", *(f"ANTHROPIC_DEFAULT_{name}_MODEL" for name in ("OPUS", "SONNET", "HAIKU"))]
        variables = dict.fromkeys(models, "local") | {"ANTHROPIC_BASE_URL": self.url, "ANTHROPIC_AUTH_TOKEN": KEY}
        variables |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        return self.run("claude", "--print", prompt, **variables)

    def read(self, path):
        return "Read", {"file_path": str(path)}


class Codex(Client):
    model = "local"
    reads_pdf = False

    def ask(self, prompt):
        (self.home / ".codex").mkdir(exist_ok=True)
        named = f'model = "{self.model}"\n' if self.model else ""
        (self.home / ".codex" / "config.toml").write_text(named + CODEX_CONFIG.format(url=self.url, context=CONTEXT))
        return self.run("codex", "exec", "--skip-git-repo-check", prompt, TERCET_API_KEY=KEY)

    def read(self, path):
        if path.suffix == ".png":
            return "view_image", {"path": str(path)}
        return "exec_command", {"cmd": f"cat {path}"}


class CodexUnderItsOwnName(Codex):
    """It then sends what it would send to OpenAI's latest model."""

    model = None

    def read(self, path):
        """Its tools are then functions in a script."""
        name, arguments = super().read(path)
        show = "image" if name == "view_image" else "text"
        return "functions__exec", {"input": f"{show}(await tools.{name}({json.dumps(arguments)}));"}


class AiSdk(Client):
    provider = "openai"
    full_context_words = "context_length_exceeded"

    def ask(self, prompt):
        return self.run("node", self.packages / "ai_sdk.mjs", self.provider, self.url, KEY, prompt)

    def read(self, path):
        return "read", {"path": str(path)}


class AiSdkAnthropic(AiSdk):
    provider = "anthropic"
    full_context_words = "prompt is too long"


class AiSdkCompatible(AiSdk):
    provider = "compatible"
    sends_files = False


CLIENTS = {
    "claude-code": ClaudeCode,
    "codex": Codex,
    "codex-own-name": CodexUnderItsOwnName,
    "ai-sdk": AiSdk,
    "ai-sdk-anthropic": AiSdkAnthropic,
    "ai-sdk-compatible": AiSdkCompatible,
}
