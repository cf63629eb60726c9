"""Claude Code, Codex and the AI SDK against a server whose model is scripted. `make agents-check` runs it."""

import argparse
import asyncio
import contextlib
import itertools
import json
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from PIL import Image

from tercet.core.protocol.validation import ContextLengthError
from tests.agents.clients import CLIENTS, CONTEXT, KEY
from tests.checkpoints import EOS
from tests.frontend.http.servers import server_thread
from tests.frontend.http.test_agents import TEMPLATE
from tests.frontend.scripted import scripted_engine

NAMES = ["local", "gpt-6.3-astra"]  # the second is Codex's default
TASK, THOUGHT, ANSWER = "Please look at the files.", "The file may help.", "All finished now."


class Trial:
    """A server, and an agent in an empty home. The model reads the `files` in turn, and then answers."""

    def __init__(self, name, packages, silence, cleanup):
        self.files, self.prompts, self.overflows, self.delay = iter(()), [], 0, 0
        self.silence, self.copies = silence, 1  # how often the model makes each call
        self.engine, self.core = scripted_engine(max_model_len=CONTEXT)
        self.core.on_submit = self._answer
        cleanup.enter_context(mock.patch.object(self.engine, "prepare_chat", self._counting(self.engine.prepare_chat)))
        options = {"chat_template": TEMPLATE, "api_key": [KEY], "served_model_name": NAMES}
        server = cleanup.enter_context(server_thread(self.engine, **options))
        home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        self.project = home / "project"
        self.project.mkdir()
        self.client = CLIENTS[name](packages, home, server.url, silence + 300)

    def _counting(self, prepare_chat):
        def prepare(messages, params, **options):
            try:
                return prepare_chat(messages, params, **options)
            except ContextLengthError:
                self.overflows += 1
                raise

        return prepare

    def _answer(self, request):
        prompt = self.engine.detokenize(request.prompt_token_ids)
        self.prompts.append(prompt)
        reply = ANSWER
        if not self.overflows and (path := next(self.files, None)):
            name, arguments = self.client.read(path)
            reply = f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>" * self.copies
        if not prompt.endswith("</think>"):
            reply = f"<think>{THOUGHT}</think>{reply}"

        async def generate():
            await asyncio.sleep(self.delay)
            self.core.emit([*self.engine.tokenize(reply, False), EOS], request=request.id)
            self.core.end("stop", request=request.id)
            self.core.finish(request=request.id)

        self.task = asyncio.ensure_future(generate())

    def finish(self):
        """The last prompt, once the agent has printed the answer."""
        printed = self.client.ask(TASK)
        assert ANSWER in printed, printed
        return self.prompts[-1]


def tool(trial):
    (path := trial.project / "tides.txt").write_text("High water is at six.")
    trial.files = iter([path])
    prompt = trial.finish()
    assert "High water is at six." in prompt.partition("<tool>")[2], prompt[-2000:]
    assert THOUGHT in prompt or trial.prompts[0].endswith("</think>"), "The reasoning did not come back."


def picture(trial):
    paths = [trial.project / name for name in ("harbour.png", "chart.pdf")][: 1 + trial.client.reads_pdf]
    for path in paths:
        Image.new("RGB", (64, 64), "blue").save(path)
    trial.files = iter(paths)
    prompt = trial.finish()
    assert prompt.count("<tool>") == len(paths), prompt[-2000:]
    if trial.client.sends_files:
        assert prompt.count("was left out here") == len(paths), prompt[-2000:]


def full_context(trial):
    def logs():
        for number in itertools.count():
            (path := trial.project / f"log-{number}.txt").write_text(f"Entry {number} of the harbour's log.\n" * 300)
            yield path

    trial.files, trial.copies = logs(), 5  # too fast for an agent to see it coming
    printed = trial.client.ask(TASK)
    assert trial.overflows, f"The context never filled.\n{printed[-2000:]}"
    if words := trial.client.full_context_words:
        assert words in printed, printed[-2000:]
        return
    assert ANSWER in printed, printed[-2000:]
    assert len(trial.prompts[-1]) < max(map(len, trial.prompts)), "The history was not shortened."


def slow_first_token(trial):
    trial.delay = trial.silence
    trial.finish()
    assert len(trial.prompts) == 1, "The agent gave up, and asked again."


SCENARIOS = {scenario.__name__: scenario for scenario in (slow_first_token, tool, picture, full_context)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", type=Path, help="a folder with ai_sdk.mjs, and what package.json names")
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--silence", type=float, default=330, help="the seconds before a slow first token")
    options = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("The agents must reach nothing but this server. Run this under `unshare --map-root-user --net`.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    def passes(name, scenario, trial):
        try:
            SCENARIOS[scenario](trial)
        except (AssertionError, subprocess.TimeoutExpired) as error:
            print(f"FAILED {name} {scenario}: {error}", flush=True)
            return False
        print(f"ok {name} {scenario}", flush=True)
        return True

    results = []
    with contextlib.ExitStack() as cleanup, ThreadPoolExecutor(len(CLIENTS)) as waiting, ThreadPoolExecutor(1) as busy:
        for scenario, name in itertools.product(options.scenarios, options.clients):
            trial = Trial(name, options.packages.resolve(), options.silence, cleanup)
            results.append((waiting if scenario == "slow_first_token" else busy).submit(passes, name, scenario, trial))
    sys.exit(not all(result.result() for result in results))


if __name__ == "__main__":
    main()
