"""64 clients with hang-ups and bad requests, on a server with little memory. It fails on a 500 or a wrong reply.

python benchmarks/server_soak.py MODEL MEMORY [MINUTES]
"""

import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pydoc_data.topics import topics

import psutil

import lanewise as lw
from lanewise.gates.peers.servers import our_command, running

CLIENTS, QUESTIONS, THREADS = 64, 48, 2
PATH = "/v1/chat/completions"
WORDS = " ".join(topics.values()).split()
SCHEMA = {"type": "object", "properties": {"topic": {"type": "string", "maxLength": 20}}, "required": ["topic"]}
SPOILERS = {"temperature": -1}, {"messages": [{}]}, {"regex": "("}, {"n": 99}, {"tools": [{}]}, {"mirostat": 1}


def question(rng):
    """A third of them start alike."""
    start = 0 if rng.random() < 1 / 3 else rng.randrange(len(WORDS) - 200)
    text = " ".join(WORDS[start : start + rng.choice([5, 30, 120])])
    options = {"max_tokens": rng.choice([1, 10, 40]), "temperature": rng.choice([0, 0.8]), "seed": rng.randrange(99)}
    return {"messages": [{"role": "user", "content": text}], **options} | rng.choice([{}, {}, {"json_schema": SCHEMA}])


def expected(model, body):
    options = {"schema" if name == "json_schema" else name: value for name, value in body.items()}
    reply = model.chat(**options)
    return reply.message["content"], reply.logprobs


def found(response, is_streamed):
    if is_streamed:
        choices = [json.loads(line[6:])["choices"][0] for line in response if line.startswith(b"data: {")]
    else:
        choices = json.load(response)["choices"]
    text = "".join((each.get("message") or each["delta"]).get("content", "") for each in choices)
    return text, [token["logprob"] for each in choices if each["logprobs"] for token in each["logprobs"]["content"]]


def act(server, rng, known):
    """Returns what became of one request."""
    (body, answer), fate = rng.choice(known), rng.choices(["answered", "hung up", "refused"], [6, 3, 1])[0]
    body = body | {"logprobs": True, "stream": rng.random() < 0.5}
    content = json.dumps(body | (rng.choice(SPOILERS) if fate == "refused" else {}))
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", PATH, content, {"Authorization": f"Bearer {server.key}"})
        if fate == "hung up":
            time.sleep(rng.expovariate(0.5))
            return fate
        response = connection.getresponse()
        if response.status != (400 if fate == "refused" else 200):
            return f"FAILED with {response.status}"
        return fate if fate == "refused" or found(response, body["stream"]) == answer else "FAILED with a wrong reply"


def client(server, seed, known, deadline):
    rng, fates = random.Random(seed), Counter()
    while time.monotonic() < deadline:
        fates[act(server, rng, known)] += 1
    return fates


def main(source, memory, minutes=20):
    model, rng = lw.load(source, THREADS), random.Random(0)
    known = [(body, expected(model, body)) for body in (question(rng) for _ in range(QUESTIONS))]
    with running([*our_command(source, THREADS), "--memory", memory]) as server, ThreadPoolExecutor(CLIENTS) as pool:
        seconds, sizes = 60 * float(minutes), []
        clients = [pool.submit(client, server, seed, known, time.monotonic() + seconds) for seed in range(CLIENTS)]
        for _ in range(10):
            time.sleep(seconds / 10)
            sizes.append(psutil.Process(server.process).memory_info().rss >> 20)
        fates = sum((each.result() for each in clients), Counter())
    print(dict(fates), f"MiB after each tenth of the time: {sizes}", sep="\n")
    sys.exit(any(fate.startswith("FAILED") for fate in fates))


if __name__ == "__main__":
    main(*sys.argv[1:])
