"""One prompt with its settings, and its place in the input for errors to name."""

import contextlib
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from jinja2 import TemplateError

from samebits.sampling_params import SamplingParams

if TYPE_CHECKING:
    from samebits.llm import LLM


@contextlib.contextmanager
def located(place: str) -> Iterator[None]:
    """Begin the message of any error about the user's data with its place."""
    try:
        yield
    except (ValueError, TypeError, TemplateError) as error:
        raise ValueError(f"{place}: {error}") from error
    except RecursionError:
        raise ValueError(f"{place}: its lists or objects are nested too deeply") from None


class Entry(NamedTuple):
    place: str
    params: SamplingParams
    carried: dict[str, Any]  # Its results repeat these fields: "id", "custom_id" and "extra".
    prompt: Any = None
    messages: Any = None
    raw: bool = False  # A raw text is continued as it is, with no chat template.
    template: Mapping[str, Any] = MappingProxyType({})  # These are keywords of `LLM.chat`, such as "tools".

    def engine_prompt(self, llm: "LLM") -> Any:
        """What `LLM.submit` takes. A text is a user's message if the model has a chat template."""
        messages = self.messages
        if isinstance(self.prompt, str) and not self.raw and getattr(llm.tokenizer, "chat_template", None):
            messages = [{"role": "user", "content": self.prompt}]
        if messages is None and self.template:
            raise ValueError(
                f"{next(iter(self.template))} is for a chat, and this prompt is continued as it is"
            )
        return self.prompt if messages is None else llm.chat_prompt(messages, **self.template)

    def check(self, llm: "LLM") -> None:
        """Raise what the engine would. The token ids are not kept, as they take far more memory than text."""
        with located(self.place):
            # A stream checks its arguments at once, and runs nothing until it is read.
            llm.stream(self.engine_prompt(llm), self.params).close()
