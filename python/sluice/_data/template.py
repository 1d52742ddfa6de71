"""Renders a chat template, through transformers and so in Jinja's sandbox."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from sluice._data import library
from sluice._data.errors import InputError, RecordError, summary

Span = tuple[int, int]
Spelled = dict[str, Any]  # a message as a template takes it


class TemplateError(RecordError):
    """The template raises an error for a chat."""


class ChatTemplate:
    """A template, with the special tokens and the arguments that it may refer to."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self.source = source
        self._variables = variables
        self._has_blocks = re.search(r"\{%-?\s*generation\s*-?%\}", source) is not None

    def render(
        self, messages: Sequence[Spelled], tools: Sequence[Any] = (), *, as_prompt: bool = False
    ) -> str:
        """The text of apply_chat_template."""
        return self._render(messages, tools, add_generation_prompt=as_prompt)[0]

    def render_with_blocks(
        self, messages: Sequence[Spelled], tools: Sequence[Any]
    ) -> tuple[str, list[Span]]:
        """Likewise, and where the template's {% generation %} blocks are in it."""
        return self._render(messages, tools, return_assistant_tokens_mask=self._has_blocks)

    def _render(
        self, messages: Sequence[Spelled], tools: Sequence[Any], **options: bool
    ) -> tuple[str, list[Span]]:
        render = library.transformers(".utils.chat_template_utils").render_jinja_template
        arguments = {**self._variables, **options, **({"tools": tools} if tools else {})}
        try:
            [text], blocks = render([messages], chat_template=self.source, **arguments)
        except jinja2.TemplateSyntaxError as problem:
            raise InputError(
                f"line {problem.lineno} of the chat template is not valid Jinja: "
                f"{problem.message} Set data.chat_template to another"
            ) from problem
        except MemoryError:
            raise
        except Exception as problem:  # a template can fail in any way that Python can
            if type(problem) is jinja2.TemplateError:  # its own raise_exception()
                raise TemplateError(f"is rejected by the chat template: {problem}") from problem
            raise TemplateError(f"makes the chat template fail: {summary(problem)}") from problem
        return text, blocks[0] if blocks else []
