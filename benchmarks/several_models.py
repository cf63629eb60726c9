"""What a further small model costs a server, in memory and in time.

    python benchmarks/several_models.py

One server has SmolLM2-135M-Instruct, and is offered all-MiniLM-L6-v2 and ms-marco-MiniLM-L6-v2, which it loads when
they are first asked for. Memory is the sum of the processes' proportional set sizes (PSS), which only Linux reports.
Another program that has torch loaded takes a share of torch's pages, so the sum is also given with all mapped files
counted in full. Run it on a machine that is otherwise idle.
"""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import httpx
import psutil
from huggingface_hub import hf_hub_download

from tercet import LLM

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
FURTHER = {"embedder": "sentence-transformers/all-MiniLM-L6-v2", "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2"}
QUESTION = "Why is the sky blue?"
PASSAGES = [f"Passage {number} says that the air scatters blue light more than red." for number in range(16)]
REQUESTS = {
    CHAT: ("/v1/chat/completions", {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 32}),
    "embedder": ("/v1/embeddings", {"input": PASSAGES}),
    "reranker": ("/v1/rerank", {"query": QUESTION, "documents": PASSAGES}),
}


def offer_further_models(folder):
    for name, model in FURTHER.items():
        LLM(model).close()  # downloads it
        Path(folder, name).symlink_to(Path(hf_hub_download(model, "config.json", local_files_only=True)).parent)


@contextlib.contextmanager
def server(*arguments):
    """`tercet serve`, once it is ready: its process, and a client."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tercet", "serve", *arguments, "--port", str(port)]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300)
    with client, psutil.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_ready(client):
                if process.poll() is not None:
                    sys.exit(f"This command has failed: {' '.join(command)}")
                time.sleep(0.1)
            yield process, client
        finally:
            process.terminate()


def is_ready(client):
    with contextlib.suppress(httpx.ConnectError):
        return client.get("/ready").is_success
    return False


def seconds_to_answer(client, model):
    path, body = REQUESTS[model]
    began = time.perf_counter()
    client.post(path, json=body | {"model": model}).raise_for_status()
    return time.perf_counter() - began


def family(process):
    return [process, *process.children(recursive=True)]


def cpu_seconds(process):
    return sum(sum(member.cpu_times()[:4]) for member in family(process))


def megabytes(process):
    """The PSS, and the same with each mapped file counted as the most that one of the processes has resident."""
    pss = anonymous = 0
    files = defaultdict(int)
    for member in family(process):
        for mapping in member.memory_maps():
            if mapping.path.startswith("/"):
                files[mapping.path] = max(files[mapping.path], mapping.rss - mapping.anonymous)
        lines = Path(f"/proc/{member.pid}/smaps_rollup").read_text().splitlines()[1:]
        sizes = {name: int(kilobytes) * 1024 for name, kilobytes, _ in map(str.split, lines)}
        pss += sizes["Pss:"]
        anonymous += sizes["Pss_Anon:"]
    return pss / 1e6, (anonymous + sum(files.values())) / 1e6


def main():
    with tempfile.TemporaryDirectory() as folder:
        offer_further_models(folder)
        with server(CHAT, "--models-dir", folder) as (process, client):
            seconds_to_answer(client, CHAT)
            print("{}: PSS {:.0f} MB, or {:.0f} MB with files in full".format(CHAT, *megabytes(process)))
            for name, model in FURTHER.items():
                cpu_before = cpu_seconds(process)
                first = seconds_to_answer(client, name)
                cpu = cpu_seconds(process) - cpu_before
                later = seconds_to_answer(client, name)
                print("and {}: PSS {:.0f} MB, or {:.0f} MB with files in full".format(model, *megabytes(process)))
                print(f"  its first answer takes {first:.2f} s ({cpu:.2f} s of CPU), and the next {later:.2f} s")


if __name__ == "__main__":
    main()
