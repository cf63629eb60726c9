"""A client of `tercet core MODEL --zmq ENDPOINT` that follows docs/protocol.md, and imports nothing from Tercet.

python examples/zmq_client.py tcp://127.0.0.1:5555 6403 1980 253 655
"""

import sys

import zmq
from msgspec import msgpack

endpoint, *prompt = sys.argv[1:]
socket = zmq.Context().socket(zmq.DEALER)
socket.rcvhwm = 0  # keep answering heartbeats, however slowly we read
socket.rcvtimeo = 30_000  # a core with an open request of ours sends something every second
socket.linger = 0
socket.connect(endpoint)


def receive():
    message = msgpack.decode(socket.recv())
    if message["type"] == "error":
        sys.exit(message["message"])
    return message


socket.send(msgpack.encode({"type": "hello", "version": 1}))
print("Connected to", receive()["info"]["model"], file=sys.stderr)

request = {"id": 1, "prompt_token_ids": [int(id_) for id_ in prompt], "params": {"temperature": 0, "max_tokens": 16}}
socket.send(msgpack.encode({"type": "request", **request}))
while True:
    outputs = receive()
    for token_id in outputs.get("token_ids", []):
        print(token_id, end=" ", flush=True)
    for _id, _index, finish_reason, *_ in outputs.get("ended", []):
        print(finish_reason)
    for _id, error, *_ in outputs.get("finished", []):
        sys.exit(error and error["message"])
