"""Reading `--input` in each of its formats."""

import csv
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import samebits as sb
from samebits.cli.inputs import read_entries
from samebits.cli.inputs.fields import EntryBuilder
from samebits.cli.results import changed_settings
from tests.support.commands import user

ROWS = [
    {"id": "a", "prompt": "Hi, café", "temperature": 0.5, "topic": "x"},
    {"id": "b", "prompt": 'Say "no"\nnow', "topic": "y"},
]
WANT = [
    ("Hi, café", {"temperature": 0.5}, {"id": "a", "extra": {"topic": "x"}}),
    ('Say "no"\nnow', {}, {"id": "b", "extra": {"topic": "y"}}),
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
TABLE = 'id,prompt,temperature,topic\na,"Hi, café",0.5,x\nb,"Say ""no""\nnow",,y\n'
SEMICOLONS = 'ID;Prompt ;Temperature;topic\na;Hi, café;0,5;x\nb;"Say ""no""\nnow";;y\n'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")

    def read(name, content, stated=None, kept=()):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_entries(folder / name, EntryBuilder(sb.SamplingParams(), kept=kept), stated)

    return read


def summary(entries):
    return [(e.messages or e.prompt, changed_settings(e.params), e.carried) for e in entries]


def request(url="/v1/chat/completions", **body):
    return json.dumps({"custom_id": "r", "method": "POST", "url": url, "body": {"model": "m", **body}})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.jsonl", LINES),
        ("in.json", LINES),
        ("in.txt", LINES),
        ("in.json", json.dumps(ROWS)),
        ("in.jsonl", json.dumps(ROWS, indent=2)),
        ("in", json.dumps(ROWS, indent=2)),
        ("in", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("in.jsonl", LINES.replace('"topic": "y"', '"topic": "y", "top_k": NaN, "messages": null, "n": 1.0')),
        ("in.csv", TABLE),
        ("in.txt", TABLE),
        ("in.CSV", "\ufeff" + TABLE.replace("\n", "\r\n")),
        ("in.csv", "Our prompts,,,\n,,,\n" + TABLE + ",,,\n"),
        ("in.csv", TABLE.replace("x\n", "x\nid,prompt,temperature,topic\n")),
        ("in.csv", 'id, prompt, temperature, topic\na, "Hi, café", 0.5, x\nb, "Say ""no""\nnow", , y\n'),
        ("in.csv", "sep=;\n" + SEMICOLONS),
        ("in.tsv", SEMICOLONS.replace(";", "\t")),
    ],
    ids=lambda value: value if value.startswith("in") else "",
)
def test_each_form_gives_the_same_entries(read, name, content):
    assert summary(read(name, content)) == WANT


@pytest.mark.parametrize(
    "prompts",
    [
        ["[INST] Hi [/INST]", "b"],
        ["{name} is here", "[1] A note"],
        ["Define:", "prompt"],
        ["Hi, Al", "Hi, Jo"],
    ],
)
def test_text_that_has_brackets_or_commas_stays_text(read, prompts):
    assert [entry.prompt for entry in read("in.txt", "\n".join(prompts))] == prompts


def test_a_stated_format_wins(read):
    assert [entry.prompt for entry in read("in.jsonl", LINES, "text")] == LINES.splitlines()
    assert [entry.prompt for entry in read("in.txt", "prompt\nHi\n", "csv")] == ["Hi"]


def test_an_array_may_list_texts(read):
    assert [entry.prompt for entry in read("in.json", '["a", "b\\nc"]')] == ["a", "b\nc"]


def test_cells_become_settings_of_their_own_type(read):
    table = (
        ",messages,Max Tokens,seed,ignore_eos,stop,stop_token_ids\n"
        '0,"[{""role"": ""user"", ""content"": ""hi""}]",8.0,9007199254740993,TRUE,7,"[1, 2]"\n'
    )
    settings = {
        "max_tokens": 8,
        "seed": 2**53 + 1,
        "ignore_eos": True,
        "stop": ("7",),
        "stop_token_ids": (1, 2),
    }
    assert summary(read("in.csv", table)) == [([user("hi")], settings, {"extra": {"column 1": "0"}})]


@pytest.mark.parametrize(
    "name", ["text", "index", "sample", "label", "topic", "step", "prompt_id", "template"]
)
def test_an_ordinary_name_is_extra_data(read, name):
    assert read("in.csv", f"prompt,{name}\na,007")[0].carried == {"extra": {name: "007"}}


@pytest.mark.parametrize(
    "name", ["temprature", "max_token", "topP", "sede", "seeds", "N", "max_new_tokens", "system", "num_beams"]
)
def test_a_misspelt_setting_is_refused_unless_it_is_kept(read, name):
    line = json.dumps({"prompt": "a", name: 1})
    with pytest.raises(ValueError, match=f"line 1: '{name}' is not a .* --keep '{name}'"):
        read("in.jsonl", line)
    assert summary(read("in.jsonl", line, kept=[name])) == [("a", {}, {"extra": {name: 1}})]


def test_a_kept_column_is_not_a_setting(read):
    entries = read("in.csv", "prompt,Temperature\na,-4", kept=["Temperature"])
    assert summary(entries) == [("a", {}, {"extra": {"Temperature": "-4"}})]


def test_openai_bodies_become_settings(read):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    chat = request(
        messages=[{"role": "developer", "content": "Be brief."}, user(parts)],
        max_completion_tokens=7,
        logprobs=True,
        top_logprobs=2,
        frequency_penalty=0,
        stop=None,
        user="me",
    )
    entries = read("in.jsonl", chat + "\n" + request("/v1/completions", prompt=["Once"], logprobs=3))
    messages = [{"role": "system", "content": "Be brief."}, user("a\nb")]
    assert summary(entries) == [
        (messages, {"max_tokens": 7, "top_logprobs": 2}, {"custom_id": "r"}),
        ("Once", {"top_logprobs": 3}, {"custom_id": "r"}),
    ]
    assert entries[1].raw


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.txt", "a\n" + "\0" * 99, "line 2: it holds a NUL"),
        ("in.txt", "hello".encode("utf-16-le"), "UTF-16"),
        ("in.csv", TABLE.encode("utf-16"), "not UTF-8"),
        ("in.txt", "\n \n", "has no prompts"),
        ("in.txt", "prompt\nHi\n", "pass --format csv or --format text"),
        ("in.txt", "Be kind, prompt, and brief\nHi\n", "pass --format csv or --format text"),
        ("in.txt", "question,answer\nWhy?,So.\n", "pass --format csv or --format text"),
        ("in.txt", f"```json\n{json.dumps(ROWS, indent=1)}\n```", "line 1: not JSON"),
        ("in.txt", "# Notes\n" + LINES, "line 1: not JSON .* --format text"),
        ("in.txt", '{"question": "a"}', "its fields are 'question'.* --format text"),
        ("in.json", "[]", "has no prompts"),
        ("in.json", '["a",', "no closing bracket"),
        ("in.json", '["a" "b"]', "item 1: not JSON"),
        ("in.json", '["a"]\n["b"]', "line 1: more follows the array"),
        ("in.json", '[\n"a",\n7]', "line 3, item 2: it must be an object"),
        ("in.json", "[" * 100_000, "nested too deeply"),
        ("in.jsonl", '{"prompt": "a", "id": ' + "[" * 64 + "]" * 64 + "}", "the limit is 64"),
        ("in.jsonl", '{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        ("in.csv", "messages\n" + "[" * 100_000, "line 2: .* nested too deeply"),
        ("in.csv", "question,kind\na,prompt\nb,prompt", 'header that has a "prompt" column'),
        ("in.csv", "prompt,Prompt\na,b", "two columns are named 'prompt'"),
        ("in.csv", 'id,prompt\n1,"a\nb"\n2,Hi, you', "line 4: it has 3 cells"),
        ("in.csv", "prompt,topic\na,b\nTotal: 1", "line 3: it has 1 of the header's 2 cells"),
        ("in.csv", 'prompt\n"a\nb', "line 2: a quoted cell does not end"),
        ("in.csv", "id,prompt\n1,", "line 2: its prompt is empty"),
        ("in.csv", "prompt,max_tokens\na,1.000", "max_tokens is '1.000'"),
        ("in.csv", "prompt,seed\na,1.23E+15", "seed is '1.23E"),
        ("in.csv", "prompt,stop\na,['x']", "write a list as JSON"),
        ("in.csv", "prompt,temprature\na,1", "use 'temperature'"),
        ("in.jsonl", request("/v1/embeddings", input="a"), "url is '/v1/embeddings'"),
        ("in.jsonl", request(prompt="a"), 'body must be an object with "messages"'),
        ("in.jsonl", request(messages=[user("a")], topic="x"), "body.topic is not supported"),
        ("in.jsonl", request(messages=[user([{"type": "image_url"}])]), "a part that is not text"),
        ("in.jsonl", request("/v1/completions", prompt=["a", "b"]), "lists 2 prompts"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 and value.isprintable() else "",
)
def test_a_bad_input_is_refused_with_its_cause(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)


@given(
    st.lists(st.text('ab ,;|\t"\n\u2028é[{', min_size=1).filter(str.strip), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_any_table_that_csv_writes_is_read_back(read, tmp_path_factory, prompts, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(prompts)])
    assert [entry.prompt for entry in read("in.csv", path.read_bytes())] == prompts


@pytest.mark.parametrize("name", ["in.txt", "in.jsonl", "in.json", "in.csv"])
def test_a_large_input_takes_a_few_times_its_size_in_memory(read, name):
    prompts = ["word " * 40_000, *["word " * 200] * 2000]
    rows = [json.dumps({"prompt": prompt}) for prompt in prompts]
    lines = {"in.txt": prompts, "in.jsonl": rows, "in.json": ["[", ",".join(rows), "]"]}
    content = "\n".join(lines.get(name, ["prompt", *prompts])).encode()
    tracemalloc.start()
    try:
        entries = read(name, content)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [entry.prompt for entry in entries] == prompts and peak < 4 * len(content)
