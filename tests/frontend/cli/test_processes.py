"""The commands as processes: signals, pipes and terminals."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tercet import Client, EngineError, SamplingParams
from tests.checkpoints import tiny_checkpoint
from tests.frontend.command_line import process, read_records, write_lines
from tests.frontend.http import processors
from tests.helpers import wait_until

SLOW = "--max-num-batched-tokens", 8, "--max-num-seqs", 4


def terminate_all(running):
    """As systemd and Slurm do."""
    for each in (*running.family(), running):
        each.terminate()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.fresh
def test_a_signal_while_the_model_loads_leaves_nothing(number):
    with process("generate", tiny_checkpoint("llama"), "Hello") as running:
        wait_until(lambda: len(running.family()) == 2)
        running.send_signal(number)
        assert (running.communicate(timeout=20), running.returncode) == ((b"", b""), 128 + number)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    "where",
    [
        "exec('send()')",
        "type('Made', (), {'field': type('Field', (), {'__set_name__': send})()})",
        "type('Dropped', (), {'__del__': send})()",
    ],
)
def test_a_signal_in_the_middle_of_an_import_ends_the_command_quietly(tmp_path, number, where):
    (tmp_path / "heavy.py").write_text(f"import signal\nsend = lambda *_: signal.raise_signal({number:d})\n{where}")
    (tmp_path / "command.py").write_text(
        "import sys, time\nfrom tercet.frontend import cli\n"
        "cli.run = lambda _: __import__('heavy') and time.sleep(20)\nsys.exit(cli.main())"
    )
    ended = subprocess.run([sys.executable, "-m", "command"], cwd=tmp_path, capture_output=True)
    assert (ended.returncode, ended.stderr) == (128 + number, b"")


@pytest.mark.fresh
def test_a_folder_without_a_model_gets_one_line(tmp_path):
    with process("core", tmp_path, "--zmq", f"ipc://{tmp_path}/core") as running:
        wait_until(lambda: len(running.family()) == 2)
        _, said = running.communicate(timeout=60)
    assert (running.returncode, said.count(b"\n")) == (1, 1), said
    assert b"config.json" in said


@pytest.mark.fresh
def test_a_closed_pipe_ends_generate_quietly():
    model = tiny_checkpoint("llama")
    with process(
        "generate", model, "Hello", "--device", "cpu", "--max-model-len", 300, "--num-kv-blocks", 100
    ) as running:
        running.stdout.close()
        wait_until(lambda: len(running.family()) == 2)
        said = running.stderr.read().decode()
        assert running.wait(20) == 128 + signal.SIGPIPE
    described = "cpu back end, float32, context of 300 tokens, KV cache of 1,600 tokens (0.8 MB)"
    assert said == f"{model} on cpu: {described}\n"


def test_ctrl_c_cuts_an_answer_and_the_chat_goes_on():
    ours, theirs = pty.openpty()
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 1 << 16))
        return text in screen

    model = tiny_checkpoint("llama", max_position_embeddings=32_768)
    words = "chat", model, "--ignore-eos", "--structured-outputs", '{"regex": "z{30000}"}', "--stop-token-ids", 2
    with process(*words, stdin=theirs, stdout=theirs, stderr=theirs) as running:
        for _ in range(2):
            wait_until(lambda: shows(b"\n> "), 60)
            screen.clear()
            os.write(ours, b"Hello\n")
            wait_until(lambda: shows(b"zzz"))
            running.send_signal(signal.SIGINT)
        wait_until(lambda: shows(b"\n> "))
        assert screen.count(b"z") < 30_000
        screen.clear()
        running.send_signal(signal.SIGINT)
        wait_until(lambda: shows(b"Ctrl-D ends it") and shows(b"\n> "))
        running.family()
        os.write(ours, b"\x04")
        assert running.wait(20) == 0
        assert not shows(b"Traceback")
    os.close(ours)
    os.close(theirs)


@pytest.mark.fresh
def test_a_core_is_served_and_measured_by_other_commands_and_drains(no_model, tmp_path):
    endpoint = f"ipc://{tmp_path}/core"
    options = "--zmq", endpoint, "--shutdown-timeout", 2, "--logits-processors", processors.SLOW
    with process("core", tiny_checkpoint("llama"), *options, text=True, cwd=Path(__file__).parents[3]) as core:
        assert "context of 512 tokens" in core.stderr.readline()
        assert endpoint in core.stderr.readline()
        if (maps := Path(f"/proc/{core.pid}/maps")).exists():
            assert "libtorch" not in maps.read_text()
        with process(
            "serve", "--connect", endpoint, "--port", 0, "--api-key", "key", "--disable-log-stats", text=True
        ) as server:
            assert "context of 512 tokens" in server.stderr.readline()
            url = server.stderr.readline().split()[-1]
            bench = "bench", "--url", url, "--num-prompts", 3, "--vocab-size", 380, "--output-len", 5, "--json"
            assert "answered 401" in no_model.refusal(*bench)
            for beams in (1, 2):
                assert no_model(*bench, "--api-key", "key", "--beams", beams) == 0, no_model.err
                assert json.loads(no_model.out)["output_tokens"] == 15
            server.terminate()
            assert (server.communicate(timeout=20), server.returncode) == (("", ""), 0)
        with Client(endpoint) as client:
            slowly = {"ignore_eos": True, "logits_processors": [processors.SLOW]}
            long, short = (client.stream([5], SamplingParams(max_tokens=count, **slowly)) for count in (500, 20))
            next(long), next(short)
            terminate_all(core)
            next(short), next(short)
            core.terminate()  # a second signal does not cut the drain
            assert list(short)[-1].finish_reason == "length"
            with pytest.raises(EngineError, match="shut down"):
                list(long)
        assert (core.communicate(timeout=20), core.returncode) == (("", ""), 0)


def test_a_server_drains_when_all_its_processes_get_sigterm():
    options = "--port", 0, "--logits-processors", processors.SLOW
    body = {"prompt": [5], "max_tokens": 30, "ignore_eos": True, "stream": True, "logits_processors": [processors.SLOW]}
    with process("serve", tiny_checkpoint("llama"), *options, text=True, cwd=Path(__file__).parents[3]) as server:
        url = next(line for line in server.stderr if "http://" in line).split()[-1]
        with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=30, trust_env=False) as reply:
            events = filter(None, reply.iter_lines())
            next(events)
            terminate_all(server)
            *_, last, done = events
        assert (json.loads(last[5:])["choices"][0]["finish_reason"], done) == ("length", "data: [DONE]")
        out, err = server.communicate(timeout=20)
        assert (out, server.returncode) == ("", 0) and all(" INFO " in line for line in err.splitlines()), err


@pytest.mark.parametrize("ending", ["killed", "terminated"])
def test_a_batch_that_is_ended_halfway_resumes(tercet, ending):
    write_lines("in", *({"prompt": f"Row {n}"} for n in range(1000)))
    words = "batch", tercet.model, "-i", "in", "--format", "flat", "--temperature", 0, "--max-tokens", 4
    with process(*words, "-o", "out", *SLOW) as running:
        wait_until(lambda: Path("out").exists() and Path("out").read_bytes().count(b"\n") >= 100, 60)
        running.send_signal(signal.SIGSTOP)
        running.family()
        assert "Another run is writing out" in tercet.refusal(*words, "-o", "out")
        if ending == "terminated":
            terminate_all(running)
            running.send_signal(signal.SIGCONT)
            said = running.communicate(timeout=20)[1]
            assert (running.returncode, b"0 failed" in said, b"to resume" in said) == (143, True, True), said
    before = Path("out").read_bytes()
    assert before.count(b"\n") < 1000
    assert tercet(*words, "-o", "out") == tercet(*words, "-o", "whole") == 0
    assert Path("out").read_bytes().startswith(before)
    assert read_records("out") == read_records("whole")
    assert len(read_records("out")) == 1000
