// The chat templates that data.chat_template knows by name. docs/chats.md shows what they render.
#pragma once

#include <array>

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

// It renders a turn alike whatever follows, so that a chat is one record. A bos_token of
// <|endoftext|> is GPT-2's convention, whose models never see one.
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

inline constexpr const char* kLlama3Template = R"({{- bos_token or '' }}
{%- for message in messages %}
    {%- if message.tool_calls %}
        {{- raise_exception('The llama3 template has no tool calls') }}
    {%- endif %}
    {{- '<|start_header_id|>' + message.role + '<|end_header_id|>\n\n' + message.content | trim }}
    {{- end_of_turn if message.role == 'assistant' else '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|start_header_id|>assistant<|end_header_id|>\n\n' }}
{%- endif %}
)";

// Gemma has no system role, so that text opens the user's first turn.
inline constexpr const char* kGemmaTemplate = R"({{- bos_token or '' }}
{%- set has_system = messages[0].role == 'system' %}
{%- for message in (messages[1:] if has_system else messages) %}
    {%- if message.tool_calls %}
        {{- raise_exception('The gemma template has no tool calls') }}
    {%- endif %}
    {%- set is_answer = message.role == 'assistant' %}
    {{- '<start_of_turn>' + ('model' if is_answer else message.role) + '\n' }}
    {{- messages[0].content + '\n\n' if has_system and loop.first else '' }}
    {{- message.content | trim + (end_of_turn if is_answer else '<end_of_turn>') + '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<start_of_turn>model\n' }}
{%- endif %}
)";

inline constexpr const char* kPhi3Template = R"({%- for message in messages %}
    {%- if message.tool_calls %}
        {{- raise_exception('The phi3 template has no tool calls') }}
    {%- endif %}
    {{- '<|' + message.role + '|>\n' + message.content }}
    {{- (end_of_turn if message.role == 'assistant' else '<|end|>') + '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|assistant|>\n' }}
{%- endif %}
)";

inline constexpr const char* kAlpacaTemplate = R"({{- bos_token or '' }}
{%- for message in messages %}
    {%- if message.tool_calls or message.role == 'tool' %}
        {{- raise_exception('The alpaca template has no tool calls') }}
    {%- elif message.role == 'assistant' %}
        {{- '### Response:\n' + message.content | trim + (eos_token or '') + '\n\n' }}
    {%- else %}
        {{- ('### Instruction:\n' if message.role == 'user' else '') + message.content | trim + '\n\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '### Response:\n' }}
{%- endif %}
)";

struct NamedTemplate {
  const char* name;
  const char* jinja;
  const char* end_of_turn = nullptr;  // the usual value of that variable, if it reads one
};

inline constexpr auto kNamedTemplates = std::to_array<NamedTemplate>({
    {"plain", kPlainTemplate},
    {"chatml", kChatMlTemplate, "<|im_end|>"},
    {"llama3", kLlama3Template, "<|eot_id|>"},
    {"gemma", kGemmaTemplate, "<end_of_turn>"},
    {"phi3", kPhi3Template, "<|end|>"},
    {"alpaca", kAlpacaTemplate},
});

}  // namespace sluice::data
