"""Writes config.schema.json, and the tables of config.md, from resumer/config/schema.py: `python docs/generate.py`."""

import ast
import inspect
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from resumer.config import schema
from resumer.config.mistakes import section_of

DOCS = Path(__file__).parent
MARK = "<!-- The rest is written by docs/generate.py. -->\n"
BASE_HELP = "A file or a list of files, relative to this one, that this config builds on. `_BASE_` and `_base_` too."


def _help(model: type[BaseModel]) -> dict[str, str]:
    """The docstring under each field. pydantic can read these itself, but would do so at every start."""
    body = ast.parse(inspect.getsource(model)).body[0].body  # type: ignore[attr-defined]
    return {
        field.target.id: after.value.value  # type: ignore[attr-defined, union-attr]
        for field, after in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def _rows(model: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, info in model.model_fields.items():
        key, inner = prefix + (info.alias or name), section_of(info.annotation)
        default = info.get_default(call_default_factory=True)
        if not isinstance(default, BaseModel):
            shown = "required" if info.is_required() else f"`{json.dumps(default, default=str).strip(chr(34))}`"
            yield f"| `{key}` | {shown} | {_help(model)[name]} |"
            yield from _rows(inner, key + ("[]." if default == [] else ".")) if inner else ()


def reference() -> str:
    head = "| Key | Default | Meaning |\n|---|---|---|\n"
    parts = [f"## Top level\n\n{head}| `base` | `[]` | {BASE_HELP} |\n" + "\n".join(_rows(schema.Config, ""))]
    for name, info in schema.Config.model_fields.items():
        if isinstance(section := info.get_default(call_default_factory=True), BaseModel):
            key = info.alias or name
            parts.append(f"## {key}\n\n{head}" + "\n".join(_rows(type(section), f"{key}.")))
    return (DOCS / "config.md").read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n" + "\n\n".join(parts) + "\n"


def json_schema() -> str:
    root: dict[str, Any] = schema.Config.model_json_schema()
    for title, definition in [("Config", root), *root["$defs"].items()]:
        model = getattr(schema, title)
        for name, info in model.model_fields.items():
            entry = definition["properties"][info.alias or name]
            entry.pop("title", None)
            entry |= {"description": _help(model)[name]} if name in _help(model) else {}
            if entry.get("items") == {"type": "string"}:  # one pattern will do for a list of them
                entry["type"] = ["array", "string"]
            if info.default_factory:  # an empty section means its defaults
                kept = {key: entry.pop(key) for key in list(entry) if key != "description"}
                entry["anyOf"] = [kept, {"type": "null"}]
    root["$defs"]["CallbackSettings"]["type"] = ["object", "string"]
    base = {"description": BASE_HELP, "type": ["string", "array", "null"], "items": {"type": "string"}}
    root["properties"] = dict.fromkeys(("base", "_BASE_", "_base_"), base) | root["properties"]
    root = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | root | {"title": "resumer config"}
    return json.dumps(root, indent=2, ensure_ascii=False) + "\n"


def files() -> dict[Path, str]:
    return {DOCS / "config.md": reference(), DOCS / "config.schema.json": json_schema()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
