"""Make a random model an agent: each of its replies counts as a call of one tool."""

import random
from typing import Any

from transformers import PreTrainedTokenizerFast

from regraft.trials import Case
from regraft.trials.data import RESERVED, make_tokenizer, word

TURNS = "max_tool_calling_iterations"  # the option that makes a case an agent's

_CHAT_TEMPLATE = (
    "{% for message in messages %} {{ message.role }} {{ message.content }}"
    "{% for call in message.tool_calls or [] %} {{ call.function | tojson }}{% endfor %} <eos>{% endfor %}"
    "{% if add_generation_prompt %} assistant{% endif %}"
)


class _CallsTheTool(PreTrainedTokenizerFast):
    def parse_response(self, response: Any, *_: object, **__: object) -> Any:
        reply = self.decode(response, skip_special_tokens=True)
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"query": reply}}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}


def episodes(case: Case, turns: int, reply: int) -> Case:
    """A random model almost never ends a reply, so each has `reply` tokens. Results have twice as many."""
    case = case.but(chat=True, completion=(reply, turns * (3 * reply + 8)))
    return case.with_options(generation_kwargs={"max_new_tokens": reply}, **{TURNS: turns - 1})


def with_tool(case: Case) -> Case:
    """The case with what cannot be sent to another process, if it is an agent's."""
    if TURNS not in case.options or case.pretrained:
        return case

    def look_up(query: str) -> str:
        """Find a text.

        Args:
            query: What to look for.
        """
        tokens = random.Random(query).choices(range(len(RESERVED), case.vocabulary), k=2 * case.completion[0])
        return " ".join(map(word, tokens))

    tokenizer = make_tokenizer(case.vocabulary)
    tokenizer.__class__, tokenizer.chat_template = _CallsTheTool, _CHAT_TEMPLATE
    tokenizer.response_template = tokenizer.response_schema = {}  # or TRL would not ask it to parse
    return case.but(arguments={**case.arguments, "tools": [look_up], "processing_class": tokenizer})
