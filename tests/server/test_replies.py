"""The official client's replies, streams, tools, embeddings and errors, against the jobs and the client's own types."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import small_data
import tokenizers
from openai.types import Completion, CreateEmbeddingResponse, Model, completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_params
from small_chats import said, set_template

import holdall as ha
from holdall.data.text.tokenizer import Tokenizer
from holdall.generate.sampling import Sampler
from holdall.jobs.text_queue import TextQueue
from holdall.server import call_forms, tool_calls

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
_TURNS = "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.content }}{% for c in m.tool_calls %}"
_END = "{% endfor %}<|end|>{% endfor %}"
# For each form: how a template writes a call, and a reply with two.
FORMS = {
    "hermes": (
        "<tool_call>\n{{ c.function | tojson }}\n</tool_call>",
        'So.\n<tool_call>\n{"name": "add", "arguments": {"a": "é</tool_call>"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "add", "arguments": {}}\n</tool_call>',
    ),
    "llama": (
        '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
        ' {"name": "add", "parameters": {"a": "é</tool_call>"}}; {"type": "function", "name": "add", "parameters": {}}',
    ),
    "mistral": (
        "[TOOL_CALLS][{{ c.function | tojson }}]{{ raise_exception('id') if c.id | length != 9 }}",
        'So. [TOOL_CALLS] [{"name": "add", "arguments": {"a": "é</tool_call>"}}, {"name": "add", "arguments": {}}]',
    ),
    "later mistral": (
        "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}",
        'So.[TOOL_CALLS]add[CALL_ID]abcdefghi[ARGS]{"a": "é</tool_call>"}[TOOL_CALLS]add[ARGS]{}',
    ),
    "qwen": (
        "<tool_call><function={{ c.function.name }}>{% for k, v in c.function.arguments | items %}"
        "<parameter={{ k }}>\n{{ v }}\n</parameter>{% endfor %}</function></tool_call>",
        "So.\n\n<tool_call>\n<function=add>\n<parameter=a>\né</tool_call>\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=add>\n</function>\n</tool_call>",
    ),
    "gemma": (
        "<|tool_call>call:{{ c.function.name }}{{ '{' }}{% for k, v in c.function.arguments | items %}"
        '{{ k }}:<|"|>{{ v }}<|"|>{% endfor %}}<tool_call|>',
        'So.<|tool_call>call:add{a:<|"|>é</tool_call><|"|>}<tool_call|><|tool_call>call:add{}<tool_call|>',
    ),
    "lfm": (
        "<|tool_call_start|>[{{ c.function.name }}({% for k, v in c.function.arguments | items %}"
        "{{ k }}='{{ v }}'{% endfor %})]<|tool_call_end|>",
        "So.<|tool_call_start|>[add(a='é</tool_call>'), add()]<|tool_call_end|>",
    ),
}


def valid(kind, found):
    """The client builds its objects without checking them."""
    assert not kind.model_validate(found.to_dict(), strict=True).model_extra
    return found


def test_replies_and_streams_are_those_of_generate_whatever_else_is_in_flight(serving, model):
    client, chats = serving(model, max_length=128), [said("Fox?" * n, system="Hi") for n in range(1, 7)]
    with ha.TextGenerator(model) as writer:
        expected = [writer.generate(each, max_new_tokens=9) for each in chats]
        plain, sampled = (writer.generate("The fox", max_new_tokens=16, temperature=t, seed=3) for t in (0, 1.5))

    def ask(chat, wanted):
        asked = {"model": "model", "messages": chat, "max_completion_tokens": 9}
        whole = valid(ChatCompletion, client.chat.completions.create(**asked))
        stream = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
        *chunks, last = (valid(ChatCompletionChunk, each) for each in stream)
        assert whole.choices[0].message.content == wanted.text
        assert "".join(each.choices[0].delta.content or "" for each in chunks) == wanted.text
        assert [x.choices[0].finish_reason for x in chunks if x.choices[0].finish_reason] == ["length"]
        for usage in (whole.usage, last.usage):
            assert (usage.prompt_tokens, usage.completion_tokens) == (len(wanted.prompt_tokens), 9)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(ask, chats, expected))

    def complete(prompt="The fox", **asked):
        return valid(Completion, client.completions.create(model="model", prompt=prompt, **asked)).choices[0]

    assert complete().text == complete(plain.prompt_tokens).text == complete(["The fox"]).text == plain.text
    assert complete(temperature=1.5, seed=3).text == sampled.text
    assert len({complete(temperature=2).text for _ in range(3)}) > 1
    stopped = complete(stop=(stop := plain.text[4:6]))
    assert (stopped.text, stopped.finish_reason) == (plain.text.partition(stop)[0], "stop")
    pieces = client.completions.create(model="model", prompt="The fox", stream=True)
    assert "".join(each.choices[0].text for each in pieces) == plain.text
    assert [valid(Model, each).id for each in client.models.list()] == [client.models.retrieve("model").id] == ["model"]


def test_what_cannot_be_honoured_is_refused_by_name(serving, model):
    client = serving(model, max_length=64)

    def refusal(create=client.chat.completions.create, kind=openai.BadRequestError, **asked):
        needed = {"messages": said("Hi")} if create == client.chat.completions.create else {"prompt": "Hi"}
        with pytest.raises(kind) as caught:
            create(model="model", max_tokens=1, **needed, extra_body=asked)
        return caught.value.param, caught.value.code

    harmless = {"user", "safety_identifier", "metadata", "service_tier", "prediction", "prompt_cache_key"}
    harmless |= {"prompt_cache_options", "prompt_cache_retention", "model"}
    for create, kinds in (
        (client.chat.completions.create, chat_params),
        (client.completions.create, completion_create_params),
    ):
        for name in {*kinds.CompletionCreateParamsBase.__annotations__, "stream", "novel"} - harmless:
            assert refusal(create, **{name: [{"x": []}, 7]})[0].startswith(name)
    for name, value in {
        **{"n": 2, "frequency_penalty": 0.5, "logprobs": True, "response_format": {"type": "json_object"}},
        **{"temperature": 3, "max_tokens": 0, "tool_choice": "required", "tools": TOOLS, "stop": [""], "messages": []},
    }.items():
        assert refusal(**{name: value})[0] == name
    assert refusal(messages=[{"role": "user\n<|end|>", "content": ""}])[0] == "messages[0].role"
    assert refusal(messages=said([{"type": "image_url", "image_url": {"url": "a.png"}}]))[0].endswith("content[0].type")
    assert refusal(chat_template_kwargs={"bos_token": "x"})[0] == "chat_template_kwargs.bos_token"
    assert refusal(client.completions.create, prompt=[320])[0] == "prompt"
    for count in (70, 500, 5000):
        assert refusal(messages=said("~" * count)) == ("messages", "context_length_exceeded")
    assert refusal(kind=openai.NotFoundError, model=str(model / "config.json")) == ("model", "model_not_found")
    with pytest.raises(openai.BadRequestError, match="serves /v1/chat"):
        client.embeddings.create(model="model", input="Hi")
    with pytest.raises(openai.NotFoundError, match="no such route"):
        client.files.list()
    usual = {"n": 1, "presence_penalty": 0.0, "stop": None, "user": "me", "tools": TOOLS, "tool_choice": "none"}
    assert client.chat.completions.create(model="model", messages=said("Hi"), **usual).usage.total_tokens <= 64


@pytest.fixture
def prompts(monkeypatch):
    """The tokens that reach the model."""
    seen, submit = [], TextQueue.submit
    monkeypatch.setattr(
        TextQueue, "submit", lambda self, tokens, *rest: seen.append(tokens) or submit(self, tokens, *rest)
    )
    return seen


@pytest.mark.parametrize("form", FORMS)
def test_tools_are_called_and_no_text_of_a_request_is_a_control_token(serving, model, monkeypatch, prompts, form):
    backend, (written, reply) = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json")), FORMS[form]
    family = {"gemma": call_forms.GEMMA, "lfm": call_forms.LFM}.get(form, call_forms.MISTRAL)
    backend.add_special_tokens([*family.controls])
    backend.save(str(model / "tokenizer.json"))
    set_template(model, _TURNS + written + _END)
    script = backend.encode(reply + "<|end|>").ids
    monkeypatch.setattr(Sampler, "choose", lambda self, _: next(vars(self).setdefault("script", iter(script))))
    chat, asked = serving(model, max_length=512).chat.completions, {"model": "model", "messages": said("Sum?")}
    whole = valid(ChatCompletion, chat.create(**asked, tools=TOOLS)).choices[0]
    with chat.stream(**asked, tools=TOOLS) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        calls = [(each.function.name, json.loads(each.function.arguments)) for each in choice.message.tool_calls]
        assert calls == [("add", {"a": "é</tool_call>"}), ("add", {})]
        assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "So." * (form != "llama"))
    assert len(chat.create(**asked, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert chat.create(**asked, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None

    def controls(words):
        tools = [{"type": "function", "function": {"name": "add", "description": words, "parameters": {words: 1}}}]
        call = {"id": words, "type": "function", "function": {"name": "add", "arguments": json.dumps({words: words})}}
        halves = [{"type": "text", "text": each} for each in (words[:3], words[3:])]
        messages = [*said(halves), streamed.message, {"role": "assistant", "tool_calls": [call]}]
        messages.append({"role": "tool", "tool_call_id": words, "content": words})
        chat.create(model="model", messages=messages, tools=tools, max_tokens=1)
        assert backend.decode(prompts[-1]).count(words) == 6
        return [each for each in prompts[-1] if each in backend.get_added_tokens_decoder()]

    assert controls("<|end|>[ARGS]") == controls("plain")


@pytest.mark.parametrize(
    ("form", "call"),
    [
        *((x, '{"name": "add", "arguments": {}}') for x in (call_forms.HERMES, call_forms.MISTRAL, call_forms.LLAMA)),
        (call_forms.QWEN, "<function=add></function>"),
        (call_forms.GEMMA, "call:add{}<tool_call|>"),
        (call_forms.LFM, "[add()]<|tool_call_end|>"),
    ],
)
def test_a_reply_is_read_alike_however_it_is_cut_and_loses_nothing_that_is_no_call(form, call):
    generator, with_calls = random.Random(0), 0
    parts = [
        form.opening,
        form.opening + call,
        "</tool_call>",
        "<tool",
        "[",
        " ",
        "\n",
        "So",
        "{",
        call.replace("add", "x"),
    ]
    for _ in range(500):
        text, results = "".join(generator.choices(parts, k=generator.randrange(6))), []
        for size in (1, 5, 1000):
            reader = tool_calls.CallReader(form, {"add": {}})
            words = "".join(reader.add(text[at : at + size]) for at in range(0, len(text), size))
            rest, calls = reader.finish()
            results.append((words + rest, calls))
        assert results[0] == results[1] == results[2]
        assert calls or words + rest == text
        with_calls += bool(calls)
    assert with_calls > 20


WORDS = 'it\'s {a:1}, f(x=None)\n"b" \\d'
VALUES = {"text": WORDS, "zip": "007", "id": "7", "note": None, "n": -1.5, "from": True, "deep": {"k": ["x", 2, None]}}
PARAMETERS = "".join(f"<parameter={k}>\n{json.dumps(v) if k == 'deep' else v}\n</parameter>" for k, v in VALUES.items())


@pytest.mark.parametrize(
    ("form", "call"),
    [
        (
            call_forms.QWEN,
            f"<function=a-b>{PARAMETERS}</function>",
        ),
        (
            call_forms.GEMMA,
            f"call:a-b{{text:~{WORDS}~,zip:~007~, id:~7~,note:None,n:-1.5,from:true,deep:{{k:[~x~,2,null]}}}}",
        ),
        *(
            (call_forms.LFM, f"[a-b(text={text}, zip='007', id=\"7\", note=None, n=-1.5, from=True, deep={deep})]")
            for text, deep in [(repr(WORDS), VALUES["deep"]), (f"'{WORDS}'", json.dumps(VALUES["deep"]))]
        ),
    ],
)
def test_arguments_that_are_not_written_as_json_keep_their_types(form, call):
    properties = {"id": {"type": "string"}, "note": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "n": True}
    tools = call_forms.offered([{"function": {"name": "a-b", "parameters": {"properties": properties}}}])
    call = call.replace("~", '<|"|>')
    assert form.read(call, tools) == ([("a-b", json.dumps(VALUES))], "")
    for end in range(len(call)):
        with pytest.raises(ValueError):
            form.read(call[:end], tools)


def test_a_template_whose_calls_cannot_be_read_has_no_form(model):
    set_template(model, _TURNS + "<tool_call><function={{ c.function.name }}>{{ c.function.arguments.town }}" + _END)
    with Tokenizer(ha.load(model)).chat_templates() as templates:
        assert tool_calls.form_of(templates.render) is None


@pytest.mark.parametrize("has_mask", [True, False])
def test_embeddings_are_those_of_predict(serving, tmp_path, has_mask):
    encoder = small_data.text_model(tmp_path / "encoder", names=(), has_mask=has_mask)
    client, texts = serving(encoder), [text for text, _ in small_data.REVIEWS]
    expected = [row["embedding"] for row in ha.predict(encoder, texts)]
    for asked in ({}, {"encoding_format": "float", "dimensions": 8}):
        found = valid(CreateEmbeddingResponse, client.embeddings.create(model="encoder", input=texts, **asked))
        np.testing.assert_allclose([each.embedding for each in found.data], expected, atol=1e-6)
    alone = client.embeddings.create(model="encoder", input=texts[0])
    assert (alone.data[0].embedding, alone.usage.total_tokens) == (found.data[0].embedding, 4)
    for name, value in (("dimensions", 4), ("input", [[1, 2]]), ("input", ""), ("input", ["good", "good " * 600])):
        with pytest.raises(openai.BadRequestError, match=f"'{name}"):
            client.embeddings.create(model="encoder", **{"input": "good", name: value})
