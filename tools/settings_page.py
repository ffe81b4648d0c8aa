"""Prints the settings reference: `python -m tools.settings_page > docs/settings.md`."""

import inspect

from meanvc_service.cli.serve import serve
from meanvc_service.settings import Settings

FOLDERS = {
    "models_dir": "~/.local/share/meanvc/models",
    "cache_dir": "~/.cache/meanvc",
    "data_dir": "~/.local/share/meanvc",
}
HEAD = """\
# Settings

<!-- Made by tools/settings_page.py from the Settings class. -->

Each is an environment variable. Where `meanvc serve` has an option for it, the option wins.

| Variable | Option | Default | |
| --- | --- | --- | --- |
"""


def page() -> str:
    rows = []
    for name, field in Settings.model_fields.items():
        option = f"`--{name.replace('_', '-')}`" * (name in inspect.signature(serve).parameters)
        default = FOLDERS[name] if field.default_factory else field.default
        if isinstance(default, list):
            default = ",".join(default) or None
        shown = "" if default is None else f"`{str(default).lower()}`"
        rows.append(f"| `MEANVC_{name.upper()}` | {option} | {shown} | {field.description} |\n")
    return HEAD + "".join(rows)


if __name__ == "__main__":
    print(page(), end="")
