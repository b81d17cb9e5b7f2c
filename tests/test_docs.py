import re
from pathlib import Path

import pytest

import lanewise as lw

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/api.md", "docs/models.md", "docs/chat.md", "docs/server.md", "docs/architecture.md"]
)
def test_the_examples_run(page, model, monkeypatch):
    monkeypatch.setattr(lw, "load", lambda _: model)  # in place of a download
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
