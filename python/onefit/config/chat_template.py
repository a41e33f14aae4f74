"""vLLM's option `chat_template`: a Jinja file, or the template itself."""

import os
from pathlib import Path

from onefit.errors import blame


def read_chat_template(value: str | None) -> str | None:
    if value is None or "{{" in value or "{%" in value:
        return value
    with blame(f"Cannot read chat_template {value}", OSError, ValueError):
        return Path(os.path.expanduser(value)).read_text(encoding="utf-8-sig")
