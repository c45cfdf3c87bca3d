"""The standard output of a command."""

import os
import shutil
import sys
from typing import Any


def style() -> dict[str, Any]:
    """The `width` and `colour` for `render_text`."""
    return {
        "width": shutil.get_terminal_size().columns,
        "colour": sys.stdout.isatty() and "NO_COLOR" not in os.environ,
    }


def show(text: str) -> None:
    """A terminal that cannot show a user's characters must not cost the report."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
