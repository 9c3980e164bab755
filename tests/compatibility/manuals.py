"""The Python examples of each released manual, in `manuals/RELEASE/PAGE.txt`. They never change.

A page is stored only if no earlier release has the same examples.
"""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUALS = Path(__file__).with_name("manuals")
_HUB_NAME = re.compile(r'"[\w-]+/[\w.-]+"')


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def python_of(text):
    """A page's examples as one program, since a later one may go on from an earlier one."""
    return "\n".join(blocks(text, "python"))


def downloads(code):
    return bool(_HUB_NAME.search(code))


def stored():
    return sorted(MANUALS.glob("*/*.txt"))


def store(release, pages):
    """`pages` gives each page's text by its name."""
    known = {"", *(path.read_text() for path in stored())}
    for name, text in pages.items():
        if (code := python_of(text)) not in known:
            (MANUALS / release).mkdir(parents=True, exist_ok=True)
            (MANUALS / release / f"{name}.txt").write_text(code)
