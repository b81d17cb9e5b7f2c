"""What HTTP and a schema cost one conversation, with no guessing. The sides take turns.

python benchmarks/server_stream.py MODEL
"""

import sys
from statistics import median

from common import once

import lanewise as lw
from lanewise.gates.peers.servers import our_command, running

THREADS, ROUNDS = 2, 15
MESSAGES = [{"role": "user", "content": "Describe twenty European towns as a JSON list, each with a long history."}]
OPTIONS = {"max_tokens": 64, "temperature": 0}
TOWN = {"type": "object", "properties": {"history": {"type": "string"}}, "required": ["history"]}
SCHEMA = {"type": "array", "items": TOWN, "minItems": 20}


def main(source):
    model = lw.load(source, THREADS)
    with running([*our_command(source, THREADS), "--draft", "none"]) as server:

        def over_http(**options):
            return server.chat(messages=MESSAGES, **OPTIONS, **options).usage["completion_tokens"]

        ways = {
            "library": lambda: len(model.chat(MESSAGES, draft=None, **OPTIONS).tokens),
            "HTTP": over_http,
            "schema": lambda: over_http(json_schema=SCHEMA),
        }
        tokens = {name: way() for name, way in ways.items()}
        rounds = [{name: tokens[name] / once(way) for name, way in ways.items()} for _ in range(ROUNDS)]
    print(f"model.chat: {median(each['library'] for each in rounds):.1f} tokens a second")
    print(f"a stream over HTTP, over that: {median(each['HTTP'] / each['library'] for each in rounds):.3f}")
    print(f"with a schema, over without: {median(each['schema'] / each['HTTP'] for each in rounds):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
