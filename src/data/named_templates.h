// The chat templates that data.chat_template knows by name. docs/chats.md shows what they render.
#pragma once

namespace sluice::data {

inline constexpr const char* kPlainTemplate = R"({{- bos_token or '' }}
{%- for message in messages %}
    {%- if message.tool_calls %}
        {{- raise_exception('The plain template has no tool calls') }}
    {%- endif %}
    {{- message.role | capitalize + ':\n' + message.content | trim }}
    {%- if message.role == 'assistant' %}
        {{- eos_token or '' }}
    {%- endif %}
    {{- '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'Assistant:\n' }}
{%- endif %}
)";

// It renders a turn alike whatever follows, so that a chat is one record. `end_of_turn` must be set
// ahead of it. A bos_token of <|endoftext|> is GPT-2's convention, whose models never see one.
inline constexpr const char* kChatMlTemplate =
    R"({%- if bos_token and bos_token not in ['<|im_start|>', '<|endoftext|>'] %}
    {{- bos_token }}
{%- endif %}
{%- set has_system = messages[0].role in ['system', 'developer'] %}
{%- if tools %}
    {{- '<|im_start|>system\n' + (messages[0].content + '\n\n' if has_system else '') }}
    {{- 'You can call these tools:\n<tools>\n' }}
    {%- for tool in tools %}
        {{- tool | tojson + '\n' }}
    {%- endfor %}
    {{- '</tools>\nWrite each call as:\n<tool_call>\n' }}
    {{- '{"name": NAME, "arguments": OBJECT}\n</tool_call><|im_end|>\n' }}
{%- endif %}
{%- for message in (messages[1:] if tools and has_system else messages) %}
    {%- set content = message.content or '' %}
    {{- '<|im_start|>' + ('system' if message.role == 'developer' else message.role) + '\n' }}
    {%- if message.role == 'assistant' %}
        {%- if message.reasoning_content %}
            {{- '<think>\n' + message.reasoning_content | trim + '\n</think>\n\n' }}
        {%- endif %}
        {{- content }}
        {%- for item in message.tool_calls or [] %}
            {%- set called = item.function or item %}
            {{- '\n' if content or not loop.first else '' }}
            {{- '<tool_call>\n{"name": ' + called.name | tojson + ', "arguments": ' }}
            {{- called.arguments if called.arguments is string else called.arguments | tojson }}
            {{- '}\n</tool_call>' }}
        {%- endfor %}
        {{- end_of_turn + '\n' }}
    {%- elif message.role == 'tool' %}
        {{- '<tool_response>\n' + content + '\n</tool_response><|im_end|>\n' }}
    {%- else %}
        {{- content + '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
)";

}  // namespace sluice::data
