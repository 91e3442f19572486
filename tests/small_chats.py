"""Chat templates in the manner of several families, and a small model that has them.

Each marks its answers with {% generation %}, so that Transformers can tell them. Holdall is given them without.
"""

import json
import re
from pathlib import Path

import small_data
from small_families import saved

CONTROLS = ["<s>", "</s>", "<|start|>", "<|end|>", "<|head|>", "[INST]", "[/INST]"]
_CALLS = (
    "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}{{ c.function.arguments | tojson }}</tool_call>"
    "{% endfor %}"
)
_ASKS = "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
TEMPLATES = {
    # It has a system prompt of its own.
    "smollm": "{% if messages[0].role != 'system' %}{{ '<|start|>system\nBe a fox.<|end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{{ '\n' }}"
    "{% endfor %}" + _ASKS,
    # It trims, and writes a call in place of the words.
    "llama": "{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}"
    "{{ '<|start|>' + m.role + '<|head|>\n\n' }}{% if m.role == 'assistant' %}{% generation %}"
    "{% if 'tool_calls' in m %}" + _CALLS + "{% else %}{{ m.content | trim }}{% endif %}<|end|>{% endgeneration %}"
    "{% else %}{{ m.content | trim }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant<|head|>\n\n' }}{% endif %}",
    # Only the last turn keeps its thought, and has an empty one if it had none.
    "qwen": "{{ tools | tojson if tools }}{% for m in messages %}{{ '<|start|>' + m.role + '\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{% set parts = m.content.split('</think>') %}{% if loop.last %}"
    "{{ '<think>' + (parts[0].split('<think>')[-1] if parts[1:] else '') + '</think>\n' }}{% endif %}"
    "{{ parts[-1].lstrip('\n') }}" + _CALLS + "<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}"
    "{{ '\n' }}{% endfor %}" + _ASKS,
    # The system prompt joins the first question, and the assistant has another name.
    "gemma": "{{ bos_token }}{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}{{ '<|start|>model\n' }}"
    "{% generation %}{{ m.content | trim }}<|end|>{% endgeneration %}{% else %}{{ '<|start|>user\n' }}"
    "{{ system if loop.first }}{{ m.content | trim }}<|end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>model\n' }}{% endif %}",
    # The system prompt moves to the last question, and an answer has no header.
    "mistral": "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if messages[0].role == 'system' and loop.revindex <= 2 %}{{ messages[0].content + '\n\n' }}{% endif %}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{% generation %} {{ m.content | trim }}{{ eos_token }}"
    "{% endgeneration %}{% endif %}{% endfor %}",
}


def set_template(folder, template, ends=("<|end|>",)):
    settings = {"bos_token": "<s>", "eos_token": "</s>" if "[INST]" in (template or "") else ends[0]}
    plain = template and {"chat_template": re.sub(r"\{% (end)?generation %\}", "", template)}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings | (plain or {})))


def chat_model(folder, template="smollm", **settings):
    """Saves a Llama with a tokenizer and a template, and returns it as Transformers loads it."""
    sizes = {"vocab_size": 320, "intermediate_size": 64, "num_hidden_layers": 1, "max_position_embeddings": 1024}
    model = saved(folder, "llama", **sizes, bos_token_id=None, eos_token_id=None, **settings)
    tokenizer = small_data.byte_tokenizer()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    set_template(folder, TEMPLATES[template])
    return model


def said(*texts, system=None):
    """A chat in which the user and the assistant take turns."""
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def expected(folder, template, messages, tools=None):
    """The tokens and labels that Transformers makes of a chat, up to the last one that is scored."""
    import transformers

    found = transformers.PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        messages, tools, chat_template=TEMPLATES[template], return_assistant_tokens_mask=True, return_dict=True
    )
    labels = [token if mask else -100 for token, mask in zip(found["input_ids"], found["assistant_masks"], strict=True)]
    while labels[-1] == -100:
        labels.pop()
    return found["input_ids"][: len(labels)], labels
