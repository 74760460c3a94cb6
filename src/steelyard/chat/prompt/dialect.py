"""What a chat template expects of a chat."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Dialect:
    """The defaults describe a template that takes any chat in OpenAI's shape, and writes all of it."""

    # Whether it writes...
    system: bool = True  # a system message that comes first
    several_systems: bool = True  # more than one of those
    later_system: bool = True  # one that comes later, in its place
    lone_system: bool = True  # a chat that has nothing else
    repeats: bool = True  # consecutive messages of one role
    assistant_first: bool = True  # a chat that the assistant opens
    empty_reply: bool = True
    system_name: bool = True
    user_name: bool = True
    assistant_name: bool = True
    calls: bool = True  # if not, the style writes them into the content
    parallel_calls: bool = True
    broken_arguments: bool = True  # those that are no JSON object, given as text
    results: bool = True  # messages of the role `tool`
    lone_results: bool = True  # those that follow no call
    user_after_result: bool = True

    # Where the tools go: in a variable of that name, under the system message's key `tools`, or in its text.
    tools: Literal["tools", "xml_tools", "functions", "system key", "system text"] = "tools"
    parts: bool = False  # whether content must be a list of parts, even where it is only text
    bare_schemas: bool = True  # whether a schema may leave out its type, description or properties
    arguments: Literal["object", "text"] = "object"
    null_content: bool = False  # whether a message of calls alone must have None as its content
    # Text before calls is in their message, in a turn of its own, or spliced into the output before `call_lead`.
    preamble: Literal["beside", "turn", "spliced"] = "beside"
    call_lead: str = ""  # a pattern for what is written between the start of a reply and the name of its first call
    # A message's key for reasoning, or "parts" for a part of its content, or "inline" for tags in its content.
    reasoning: str = "reasoning_content"
    needs_reasoning: bool = False  # whether that key must be there even when it is empty
