"""The text model within a multimodal checkpoint: its config, and the names of its tensors."""

import re
from typing import Any, NamedTuple

from samebits.checkpoint.options import need_option

_TIED = "tie_word_embeddings"
# The start of a name in a text model's decoder or head, within any multimodal model or on its own.
_DECODER = re.compile(
    r"^((model\.)?language_model\.(model\.)?|model\.)(?=embed_tokens|layers|norm|per_layer)"
)
_HEAD = re.compile(r"^(?=lm_head)")


class Nesting(NamedTuple):
    """Where a checkpoint has its text model. By default, the text model is all that it has."""

    prefix: str = ""
    skipped: tuple[str, ...] = ()  # the starts of the names in the other modules

    def as_stored(self, name: str) -> str:
        """The name that the Hub's checkpoints have for a tensor, which transformers may have renamed."""
        return _HEAD.sub(self.prefix, _DECODER.sub(f"{self.prefix}model.", name))

    def as_held(self, name: str) -> str:
        """The name that most of transformers' multimodal classes have for a stored module."""
        if not self.prefix:
            return name
        return name.removeprefix(self.prefix).replace("model.", "model.language_model.", 1)


class Multimodal(NamedTuple):
    architecture: str
    text_types: tuple[str, ...]  # the first is the default
    others: tuple[str, ...] = ("vision_tower", "multi_modal_projector")  # modules that are not loaded
    tied: bool = True  # the default of the outer config's tie_word_embeddings


MULTIMODAL = {
    "llama4": Multimodal(
        "Llama4ForConditionalGeneration", ("llama4_text",), ("vision_model", "multi_modal_projector"), False
    ),
    "gemma3": Multimodal("Gemma3ForConditionalGeneration", ("gemma3_text",)),
    "gemma4": Multimodal(
        "Gemma4ForConditionalGeneration",
        ("gemma4_text",),
        ("vision_tower", "audio_tower", "embed_vision", "embed_audio"),
    ),
    "mistral3": Multimodal("Mistral3ForConditionalGeneration", ("mistral", "ministral3")),
    "qwen3_5": Multimodal("Qwen3_5ForConditionalGeneration", ("qwen3_5_text",), ("visual",), False),
    "qwen3_5_moe": Multimodal(
        "Qwen3_5MoeForConditionalGeneration", ("qwen3_5_moe_text",), ("visual",), False
    ),
}


def text_model(config: dict[str, Any]) -> tuple[dict[str, Any], Nesting]:
    """The config of the text model, which is `config` itself unless that is multimodal."""
    outer = MULTIMODAL.get(str(config.get("model_type")))
    if outer is None:
        return config, Nesting()
    need_option("architectures", config.get("architectures"), ([outer.architecture], None))
    if not isinstance(config.get("text_config"), dict):
        raise ValueError(f"the config's text_config is {config.get('text_config')!r}; it must be an object")
    text = {"model_type": outer.text_types[0], **config["text_config"]}
    need_option("text_config.model_type", text["model_type"], outer.text_types)
    # Either config may say so. A stored head that differs from the embedding is used all the same.
    text[_TIED] = bool(config.get(_TIED, outer.tied) or text.get(_TIED))
    skipped = tuple(f"{root}{module}." for module in outer.others for root in ("", "model."))
    return text, Nesting("language_model.", skipped)
