import doctest
import re
from pathlib import Path

import pytest

import skot

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("doc/*.md"))]
    if BLOCK.search(p.read_text("utf-8"))
]
DOCUMENTED = [name for name in skot.__all__ if ">>>" in getattr(skot, name).__doc__]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_prints_documented_output(page, tmp_path, monkeypatch, capsys):
    """A `print(...)  # 1.5` promises that output; `# about 1.5`, a number within a tenth of it."""
    monkeypatch.chdir(tmp_path)
    code = "\n".join(BLOCK.findall(page.read_text("utf-8")))
    exec(compile(code, page.name, "exec"), {"__name__": "__main__"})
    promises = re.findall(r"^ *print\(.*\)  # (.*)$", code, re.MULTILINE)
    for promise, printed in zip(promises, capsys.readouterr().out.splitlines(), strict=True):
        if promise.startswith("about "):
            assert float(printed) == pytest.approx(float(promise[6:]), rel=0.1)
        else:
            assert printed == promise


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring_example(name):
    example = doctest.DocTestParser().get_doctest(getattr(skot, name).__doc__, {}, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0
