"""The example for Ray Serve, on a real cluster that keeps to loopback."""

import json
import subprocess
import sys
from pathlib import Path

from test_ray import environment, pytestmark  # noqa: F401


def test_two_replicas_on_ray_serve_give_the_same_reply(model, environment):  # noqa: F811
    code = f"""
import json, socket, sys
from concurrent.futures import ThreadPoolExecutor
sys.path.insert(0, {str(Path(__file__).parents[1] / "examples")!r})
import httpx2, openai, ray_serve
from ray import serve
from lanewise.integrations.batch.cluster import LOCAL, connected

with socket.create_server(("127.0.0.1", 0)) as spare:
    port = spare.getsockname()[1]
with connected(LOCAL, 2):
    serve.start(http_options=dict(host="127.0.0.1", port=port))
    serve.run(ray_serve.build(dict(model={model.source!r}, threads="1")))
    http = httpx2.Client(trust_env=False, headers={{"Authorization": "Bearer key"}})
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{{port}}/v1", api_key="key", http_client=http)

    def ask(_):
        chunks = client.completions.create(model="any", prompt="Hello", temperature=1, seed=3, stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks)

    with ThreadPoolExecutor(8) as users:
        texts = set(users.map(ask, range(48)))
    pages = [http.get(f"http://127.0.0.1:{{port}}/metrics").text for _ in range(40)]
    serve.shutdown()
busy = {{line for page in pages for line in page.splitlines() if line.startswith("lanewise_completion_tokens_created")}}
print(json.dumps([list(texts), len(busy)]))
"""
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=environment | {"LANEWISE_API_KEY": "key"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    expected = model.generate("Hello", temperature=1, seed=3, max_tokens=16).text
    assert json.loads(done.stdout.splitlines()[-1]) == [[expected], 2]
