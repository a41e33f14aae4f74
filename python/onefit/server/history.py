"""A client's conversation in an order that the chat template can write."""

import itertools

from onefit.data.chat import Message, Template
from onefit.data.template_inputs import text_of


def arranged(messages: list[Message], template: Template) -> list[Message]:
    messages = _with_results_in_order(messages)
    if any(each["role"] == "system" for each in messages[1:]) and not template.writes_later_system_turns:
        # Agents send their instructions in several turns.
        system = "\n\n".join(text_of(each) for each in messages if each["role"] == "system")
        return [{"role": "system", "content": system}, *(each for each in messages if each["role"] != "system")]
    return messages


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """The APIs pair a result with its call by id. Most templates write no ids, so the model pairs them by position."""
    ordered: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        turns = list(group)
        ordered += _in_order_of(ordered[-1].get("tool_calls", []), turns) if are_results and ordered else turns
    return ordered


def _in_order_of(calls: list[Message], results: list[Message]) -> list[Message]:
    places = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
    if any(str(each.get("tool_call_id")) not in places for each in results):
        return results
    return sorted(results, key=lambda result: places[str(result["tool_call_id"])])
