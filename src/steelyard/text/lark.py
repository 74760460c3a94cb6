"""What a reply must look like, in llguidance's dialect of Lark. Every text from a request enters as a JSON literal."""

import json
import re
from collections.abc import Mapping
from typing import Any

from steelyard.text.call_styles import CallStyle, is_plain_text
from steelyard.text.thinking import Thinking

Schema = Mapping[str, Any]

# No free space: a model that is forced off its path would fill the reply with it.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


class _Rules:
    def __init__(self) -> None:
        self.lines = ["TEXT: /(?s:.*)/", "SPACE: /[ \\n]{1,2}/", "ID: /[A-Za-z0-9]{9}/"]

    def add(self, body: str, lazy: bool = False) -> str:
        name = f"rule{len(self.lines)}"
        self.lines.append(f"{name}{'[lazy]' * lazy}: {body}")
        return name

    def until(self, mark: str) -> str:
        return self.add(f"TEXT {_literal(mark)}", lazy=True)

    def json(self, schema: Schema) -> str:
        return self.add(f"%json {json.dumps({**schema, 'x-guidance': _JSON_OPTIONS})}")

    def call(self, style: CallStyle, name: str, parameters: Schema) -> str:
        """Without its marker."""
        words = {"NAME": _literal(name), "ID": "ID"}
        head = " ".join(words.get(piece) or _literal(piece) for piece in re.split(r"\b(NAME|(?<=\])ID)\b", style.head))
        arguments = self._tags(parameters) if style.tagged else self.json({"type": "object", **parameters})
        return self.add(f"{head} {arguments} {_literal(style.tail)}")

    def _tags(self, parameters: Schema) -> str:
        shared = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
        tags = []
        for key, schema in parameters.get("properties", {}).items():
            closing = "\n</parameter>\n"
            if is_plain_text(schema):
                value = self.until(closing)
            elif isinstance(schema, Mapping) and schema.get("type") == "string" and schema.get("enum"):
                value = f"({' | '.join(_literal(f'{each}{closing}') for each in schema['enum'])})"
            else:
                value = f"{self.json(shared | (schema if isinstance(schema, dict) else {}))} {_literal(closing)}"
            tag = _literal(f"<parameter={key}>\n")
            tags.append(f"({tag} {value}){'?' * (key not in parameters.get('required', ()))}")
        return " ".join(tags)


def reply_grammar(
    *,
    thinking: Thinking | None = None,
    answer: Schema | None = None,
    style: CallStyle | None = None,
    functions: Mapping[str, Schema] | None = None,
    must_call: bool = False,
    one_call: bool = False,
) -> str:
    """Reasoning is free. Then come calls of `functions`, or else an answer: to the schema, or any text."""
    rules, endings = _Rules(), []
    if style and functions:
        call = rules.add(" | ".join(rules.call(style, name, parameters) for name, parameters in functions.items()))
        again = "" if style.around else style.marker
        more = "" if one_call or style.between is None else f"({_literal(style.between + again)} {call})*"
        opening, closing = style.around or ("", "")
        calls = rules.add(f"{_literal(opening)} {call} {more} {_literal(closing)}")
        if not must_call and answer is None:
            text = "TEXT" if style.marker else r"/\s*([^{\s](?s:.*))?/"
            lead = rules.until(style.marker) if style.marker else ""
            return "\n".join([f"start: {text} | {lead} {calls}", *rules.lines])
        endings.append(f"{_literal(style.marker)} {calls}")
    if answer is not None and not must_call:
        endings.append(rules.json(answer))
    thought = ""
    if thinking:
        thought = f"({_literal(thinking.opening)} {rules.until(thinking.closing)}){'?' * bool(thinking.opening)}"
    return "\n".join([f"start: {thought} SPACE? ({' | '.join(endings)})", *rules.lines])
