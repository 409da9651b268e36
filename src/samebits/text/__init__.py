"""Text to token ids and back: prompts, chat templates, detokenizing, stops, reasoning and tool calls."""

from samebits.text.answer_format import ChatPrompt
from samebits.text.answers import detokenizer_for
from samebits.text.detokenizer import Detokenizer
from samebits.text.prompts import Conversation, Prompt, PromptEncoder
from samebits.text.tools import ToolCall
from samebits.text.vocabulary import Vocabulary

__all__ = [
    "ChatPrompt",
    "Conversation",
    "Detokenizer",
    "Prompt",
    "PromptEncoder",
    "ToolCall",
    "Vocabulary",
    "detokenizer_for",
]
