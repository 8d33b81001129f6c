"""Runs the Python blocks of the tutorials, each page as one script, and keeps their plots."""

from __future__ import annotations

import contextlib
import io
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import mindspore as ms

DOCS = Path(__file__).resolve().parent
FIGURES = DOCS / "_figures"
PAGES = [DOCS.parent / "README.md"]
PAGES += [DOCS / f"{name}.md" for name in ("quickstart", "recipes", "datasets", "from_boat")]
# That one downloads a model, so it runs only when it is named on the command line.
PAGES += sorted(page for page in DOCS.glob("tutorials/*.md") if page.stem != "pretrained")


def script(page: Path) -> str:
    """The page with all but its Python blocks blanked, so that errors give the page's lines."""
    parts = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```$)", page.read_text(encoding="utf-8"))
    return "".join(part if i % 2 else "\n" * part.count("\n") for i, part in enumerate(parts))


def run(page: Path) -> None:
    output = io.StringIO()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                exec(compile(script(page), page, "exec"), {"__name__": "__main__"})
        except BaseException:
            print(output.getvalue())
            raise
        finally:
            os.chdir(DOCS)
        for picture in Path(folder).glob("*.png"):
            shutil.copy(picture, FIGURES)


if __name__ == "__main__":
    os.environ["MPLBACKEND"] = "Agg"
    ms.runtime.launch_blocking()  # the same results, and far faster on a busy build machine
    FIGURES.mkdir(exist_ok=True)
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        print(f"Running {page.name}", flush=True)
        run(page)
