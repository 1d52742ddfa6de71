"""What a template puts around a turn, going by how it renders a small chat.

<|im_start|>user ...<|im_end|> <|im_start|>assistant ...<|im_end|> <|im_start|>user ...
                    '----------- header -----------'    '-closer-' '-user_header--'
"""

import contextlib
import itertools
import re
from typing import NamedTuple

from sluice._data.chat import Chat
from sluice._data.dialect import (
    ANSWER,
    ASKING,
    CALLING,
    CLOSE_THOUGHT,
    OPEN_THOUGHT,
    PLANNING,
    QUESTION,
    RESULT,
    THINKING,
    THOUGHT,
    Dialect,
)
from sluice._data.errors import InputError
from sluice._data.messages import Message
from sluice._data.template import TemplateError
from sluice._data.tokenizer import TextTokenizer

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
# Texts are compared in whole tags and words, since two different ones often start alike.
ATOM = re.compile(rf"{TAG.pattern}|\w+|\W")


class Framing(NamedTuple):
    """The fixed texts of one template."""

    header: str  # from the end of a question to the end of the generation prompt
    user_header: str
    closer: str  # ends an answer
    trailer: str  # follows the closer at the end of a chat
    # In a template with no closer, the model stops by starting the next speaker's header. This is
    # that token after an answer, and after calls.
    handovers: tuple[str, str]
    thought_opener: str
    thought_closer: str  # with the blanks around it
    end_id: int | None  # the token at which generation should stop

    def opens_thought(self, prompt: str) -> bool:
        """Whether the model starts its turn within a thought."""
        return _ends_in(prompt, self.thought_opener)

    def closes_thought(self, prompt: str) -> bool:
        """Whether the prompt keeps the model from thinking, with an empty thought."""
        return _ends_in(prompt, self.thought_closer.strip())


def find(dialect: Dialect, tokenizer: TextTokenizer) -> Framing:
    """An InputError if the template cannot render a question and its answer."""

    def render(*messages: Message, as_prompt: bool = False) -> str:
        return dialect.render(Chat(messages), as_prompt=as_prompt)

    answer = Message("assistant", ANSWER)
    try:
        prompt, exchange = render(ASKING, as_prompt=True), render(ASKING, answer)
        continued = render(ASKING, answer, ASKING, as_prompt=True)
        always_prompts = render(ASKING, answer, as_prompt=True) == exchange
    except TemplateError as problem:
        raise InputError(f"even a plain question and answer {problem}") from problem
    if ANSWER not in exchange:
        raise InputError(
            "the chat template leaves out the assistant's messages. Set data.chat_template to "
            "a file of Jinja that renders `messages`, or to chatml"
        )
    last, earlier = exchange.rpartition(ANSWER)[2], _between(continued, ANSWER, QUESTION)
    closer = _closer(last, earlier, tokenizer, always_prompts=always_prompts)

    handovers = ["", ""]
    if not closer.strip() and not last.strip():
        handovers = [tokenizer.leading_token(earlier)] * 2
        with contextlib.suppress(TemplateError):
            result = render(ASKING, CALLING, RESULT).removeprefix(render(ASKING, CALLING))
            handovers[1] = tokenizer.leading_token(result) or handovers[0]

    thought_tags = "", ""
    if dialect.spelling.thought == "inline":
        thought_tags = OPEN_THOUGHT, f"\n{CLOSE_THOUGHT}\n\n"
    elif dialect.spelling.thought:
        thinking = render(ASKING, THINKING)
        after = _between(thinking, THOUGHT, ANSWER)
        if THOUGHT not in thinking:  # it needs a call, whose own tags follow the thought's
            thinking = render(ASKING, PLANNING)
            after = thinking.partition(THOUGHT)[2]
            after = after[: next((tag.end() for tag in TAG.finditer(after)), 0)]
        before = thinking.partition(THOUGHT)[0]
        start = max((tag.start() for tag in TAG.finditer(before)), default=0)
        thought_tags = before[start:].strip(), after

    end_id = tokenizer.trailing_id((closer + handovers[0]).rstrip())
    return Framing(
        prompt.rpartition(QUESTION)[2],
        earlier.removeprefix(closer).strip(),
        closer,
        last.removeprefix(closer),
        (handovers[0], handovers[1]),
        *thought_tags,
        tokenizer.end_id if end_id is None else end_id,
    )


def shared_start(one: str, other: str) -> str:
    """The tags, words and signs that both start with."""
    pairs = zip(ATOM.finditer(one), ATOM.finditer(other), strict=False)
    return "".join(own[0] for own, _ in itertools.takewhile(lambda it: it[0][0] == it[1][0], pairs))


def _ends_in(text: str, tag: str) -> bool:
    return bool(tag) and text.rstrip().endswith(tag)


def _between(text: str, before: str, after: str) -> str:
    return text.partition(before)[2].rpartition(after)[0]


def _closer(last: str, earlier: str, tokenizer: TextTokenizer, *, always_prompts: bool) -> str:
    """Given what follows an answer at the end of a chat, and before another question."""
    shared = shared_start(last, earlier)
    # If they share nothing, the last turn has an end of its own, as gpt-oss's <|return|>.
    closer = shared.rstrip() or last.rstrip() or shared
    end_token = tokenizer.special_tokens.get("eos_token")
    if end_token and end_token in closer:
        return closer[: closer.index(end_token) + len(end_token)]
    if always_prompts and not shared.strip() and earlier.strip() and shared:
        return shared  # the rest is the next turn's header
    first_tag = TAG.search(closer)
    return closer[: first_tag.end()] if first_tag and always_prompts else closer
