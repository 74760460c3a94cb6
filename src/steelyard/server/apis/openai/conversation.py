"""From OpenAI's messages and tools to a chat request."""

from typing import cast, get_args

from steelyard.chat.request import ChatRequest, Effort, Image, Message, Tool, ToolCall
from steelyard.server.apis.openai import bodies
from steelyard.server.apis.openai.custom_tools import custom_arguments, custom_tool

_TEMPLATES_OWN = ("default", "auto")


def chat_request(body: bodies.Conversation) -> ChatRequest:
    """The request as far as it makes the prompt."""
    effort = _effort(body)
    variables = body.chat_template_kwargs
    if effort is not None and effort not in get_args(Effort):  # some templates have levels of their own
        variables = {"reasoning_effort": effort} | variables
        effort = None
    return ChatRequest(
        messages=tuple(_message(each, f"messages[{at}]") for at, each in enumerate(body.messages)),
        tools=tuple(map(_tool, body.tools)),
        reasoning_effort=cast(Effort | None, effort),
        continue_last=body.continue_final_message,
        template_variables=variables,
    )


def _effort(body: bodies.Conversation) -> str | None:
    """Each gateway has its own switch. One that is off wins, and then a level that is named."""
    switches = [body.enable_thinking, body.think, body.reasoning.enabled if body.reasoning else None]
    if body.thinking:
        switches.append({"enabled": True, "disabled": False}.get(body.thinking.type))
    if False in switches:
        return "none"
    level = body.reasoning_effort or (body.reasoning.effort if body.reasoning else None)
    if level and level not in _TEMPLATES_OWN:
        return level
    return "medium" if True in switches else None


def _message(given: bodies.Message, place: str) -> Message:
    parts = [
        Image.from_base64(part.image_url.url, f"{place}.content[{at}]") if part.image_url else part.text or part.refusal
        for at, part in enumerate(given.content or ())
    ]
    return Message.of_parts(
        "system" if given.role == "developer" else given.role,
        parts if any(parts) else [given.refusal],
        name=given.name,
        reasoning=given.reasoning_content or given.reasoning,
        tool_calls=tuple(map(_call, given.tool_calls)),
        tool_call_id=(given.tool_call_id or "") if given.role == "tool" else "",
    )


def _call(given: bodies.ToolCall) -> ToolCall:
    if given.custom:
        return ToolCall(given.id, given.custom.name, custom_arguments(given.custom.input))
    assert given.function
    return ToolCall(given.id, given.function.name, given.function.arguments)


def _tool(given: bodies.Tool) -> Tool:
    if function := given.function:
        parameters = function.parameters
        if parameters is None:
            parameters = {"type": "object", "properties": {}, "additionalProperties": False}
        return Tool(function.name, function.description, parameters, function.strict)
    assert given.custom
    if grammar := given.custom.format and given.custom.format.grammar:
        return custom_tool(given.custom.name, given.custom.description, grammar.syntax, grammar.definition)
    return custom_tool(given.custom.name, given.custom.description)
