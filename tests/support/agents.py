"""Small chat templates that write reasoning and tool calls as each family does, and a model that has one."""

from typing import NamedTuple

from samebits.sampling_params import SamplingParams
from samebits.text import PromptEncoder, Vocabulary, detokenizer_for
from tests.support.checkpoints import save_tiny
from tests.support.tokenizers import CHANNEL_MARKERS, SPECIAL, byte_level

_DEEPSEEK = {
    key: f"<\uff5ctool\u2581{words}\uff5c>".replace(" ", "\u2581")
    for key, words in {
        "A": "calls begin",
        "Z": "calls end",
        "B": "call begin",
        "E": "call end",
        "S": "sep",
    }.items()
}


def chatml(calls="", note="", opening=""):
    """`calls` shows a message's tool calls, each of which is `c`."""
    return (
        "{% if tools %}<|im_start|>tools " + note + "{% for t in tools %} {{ t.function.name }}{% endfor %}"
        "<|im_end|>{% endif %}{% for m in messages %}<|im_start|>{{ m.role }} "
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant " + opening + "{% endif %}"
    )


def _each(call, between=""):
    return (
        "{% for call in m.tool_calls %}{% set c = call.function %}"
        + ("{{ '' if loop.first else '" + between + "' }}" + call)
        + "{% endfor %}"
    )


def _keyed(argument, between=""):
    value = "{{ v if v is string and not '" + between + "' else v | tojson }}"
    return (
        "{% for k, v in c.arguments.items() %}{{ '' if loop.first else '" + between + "' }}"
        + argument.replace("KEY", "{{ k }}").replace("VALUE", value)
        + "{% endfor %}"
    )  # fmt: skip


_OBJECT = '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}'
_SWITCH = "{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>{% endif %}"
HERMES = chatml(_each(f"<tool_call>\n{_OBJECT}\n</tool_call>", "\\n"), opening=_SWITCH)
_SHORT_IDS = "{% for c in m.tool_calls if c.id | length != 9 %}{{ raise_exception('a long id') }}{% endfor %}"
_ONE_CALL = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
_BARE = _each('{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}')
HARMONY = (
    "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}{% set c = m.tool_calls[0].function %}"
    "{% if m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}"
    " to=functions.{{ c.name }}<|channel|>commentary json<|message|>{{ c.arguments | tojson }}<|call|>"
    "{% else %}<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


class Family(NamedTuple):
    template: str
    special: tuple[str, ...]
    two_calls: str  # what its model writes for `CALLS`, or for the first if it makes one at a time

    def tokenizer(self, kind=byte_level):
        return kind(self.template, SPECIAL + self.special)


CALLS = [("find", {"city": "Oslo <b>", "days": 2}), ("wait", {})]
_FIND = '{"city": "Oslo <b>", "days": 2}'
_OBJECTS = ['{"name": "find", "arguments": ' + _FIND + "}", '{"name": "wait", "arguments": {}}']
_TAGGED = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _OBJECTS)
_LIST = f"[{', '.join(_OBJECTS)}]"
_PARAMETERS = [call.replace("arguments", "parameters") for call in _OBJECTS]
FAMILIES = {
    "hermes": Family(HERMES, ("</tool_call>",), _TAGGED),
    # Here the closing tag is ordinary text.
    "hermes-text": Family(HERMES, (), _TAGGED),
    "qwen-xml": Family(
        chatml(
            _each(
                "<tool_call>\n<function={{ c.name }}>\n"
                + _keyed("<parameter=KEY>\nVALUE\n</parameter>\n")
                + "</function>\n</tool_call>",
                "\\n",
            )
        ),
        ("</tool_call>",),
        "<tool_call>\n<function=find>\n<parameter=city>\nOslo <b>\n</parameter>\n<parameter=days>\n2\n"
        "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=wait>\n</function>\n</tool_call>",
    ),
    "glm": Family(
        chatml(
            _each(
                "<tool_call>{{ c.name }}"
                + _keyed("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>")
                + "</tool_call>"
            )
        ),
        ("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        "<tool_call>find<arg_key>city</arg_key><arg_value>Oslo <b></arg_value><arg_key>days</arg_key>"
        "<arg_value>2</arg_value></tool_call><tool_call>wait</tool_call>",
    ),
    # Its template names the marker, but shows no calls.
    "granite": Family(chatml(note="<|tool_call|>"), ("<|tool_call|>",), f"<|tool_call|>{_LIST}"),
    "mistral": Family(
        chatml(f"{_SHORT_IDS}[TOOL_CALLS][{_each(_OBJECT, ', ')}]"), ("[TOOL_CALLS]",), f"[TOOL_CALLS]{_LIST}"
    ),
    "mistral-spaced": Family(
        chatml(f"[TOOL_CALLS] [{_each(_OBJECT, ', ')}]"), ("[TOOL_CALLS]",), f"[TOOL_CALLS] {_LIST}"
    ),
    "mistral-args": Family(
        chatml(_each("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}")),
        ("[TOOL_CALLS]", "[ARGS]"),
        f"[TOOL_CALLS]find[ARGS]{_FIND}[TOOL_CALLS]wait[ARGS]{{}}",
    ),
    # These two want the arguments as text.
    "deepseek": Family(
        chatml(
            "{A}{0}{Z}".format(
                _each("{B}{{{{ c.name + '{S}' + c.arguments }}}}{E}".format(**_DEEPSEEK)), **_DEEPSEEK
            )
        ),
        tuple(_DEEPSEEK.values()),
        "{A}{B}find{S}{0}{E}{B}wait{S}{{}}{E}{Z}".format(_FIND, **_DEEPSEEK),
    ),
    "deepseek-fenced": Family(
        chatml(
            "{A}{0}{Z}".format(
                _each(
                    "{B}function{S}{{{{ c.name + '\n```json\n' + c.arguments }}}}\n```{E}".format(
                        **_DEEPSEEK
                    ),
                    "\\n",
                ),
                **_DEEPSEEK,
            )
        ),
        tuple(_DEEPSEEK.values()),
        "{A}{B}function{S}find\n```json\n{0}\n```{E}\n{B}function{S}wait\n```json\n{{}}\n```{E}{Z}".format(
            _FIND, **_DEEPSEEK
        ),
    ),
    "olmo": Family(
        chatml(
            "<function_calls>"
            + _each("{{ c.name }}(" + _keyed("KEY=VALUE", ", ") + ")", "\\n")
            + "</function_calls>"
        ),
        (),
        '<function_calls>find(city="Oslo <b>", days=2)\nwait()</function_calls>',
    ),
    "llama3": Family(chatml(_ONE_CALL + _BARE, "ipython"), ("<|python_tag|>",), _PARAMETERS[0]),
    "llama4": Family(
        chatml("<|python_start|><|python_end|>" + _BARE, "ipython"),
        ("<|python_start|>", "<|python_end|>"),
        "<|python_start|><|python_end|>" + "".join(_PARAMETERS),
    ),
    "harmony": Family(
        HARMONY,
        (*CHANNEL_MARKERS, "<|call|>"),
        f" to=functions.find<|channel|>commentary json<|message|>{_FIND}",
    ),
}
ONE_CALL = ("llama3", "harmony")

USER = {"role": "user", "content": "hi"}
# A random model ends each of these values soon.
PLACE = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 8},
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool("find", PLACE), tool("wait", NOTHING)]


class Chat:
    """Prompts and answers for a tokenizer, with no model."""

    def __init__(self, tokenizer):
        self.tokenizer, self.vocabulary = tokenizer, Vocabulary(tokenizer)
        self._encoder = PromptEncoder(tokenizer, len(tokenizer), 4096)

    def prompt(self, messages=(USER,), **keywords):
        return self._encoder.encode_chat("messages", messages, keywords)

    def parse(self, prompt, tokens, **settings):
        """Returns the text, the reasoning and the calls, once the stream's pieces have added up to them."""
        parser = detokenizer_for(self.vocabulary, prompt, SamplingParams(**settings))
        pieces = []
        for token in tokens:
            parser.add(token)
            pieces.append((parser.take(), *parser.take_parts()))
            if parser.stopped:
                break
        parser.close()
        texts, reasonings, calls = zip(*pieces, (parser.take(), *parser.take_parts()), strict=True)
        assert ("".join(texts), "".join(reasonings)) == (parser.whole, parser.reasoning)
        assert list(sum(calls, ())) == parser.tool_calls
        return parser.whole, parser.reasoning, [(call.name, call.arguments) for call in parser.tool_calls]


def save_agent(folder, family="qwen3"):
    """A random model with the usual geometry, which can reason and call tools."""
    tokenizer = FAMILIES["hermes"].tokenizer()
    tokenizer.save_pretrained(folder)
    return save_tiny(folder, family, eos_token_id=tokenizer.convert_tokens_to_ids("<|im_end|>"))
