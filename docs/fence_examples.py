"""Has the site show the doctests in docstrings as code."""

import re
from typing import Any

import griffe


class FenceExamples(griffe.Extension):
    """Puts a Markdown fence around each paragraph that begins with a prompt."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if text := obj.docstring:
            text.value = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", text.value)
