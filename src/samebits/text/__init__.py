"""Text to token ids and back: prompts, chat templates, detokenizing and stop strings."""

from samebits.text.detokenizer import Detokenizer
from samebits.text.prompts import ChatPrompt, Conversation, Prompt, PromptEncoder
from samebits.text.vocabulary import Vocabulary

__all__ = ["ChatPrompt", "Conversation", "Detokenizer", "Prompt", "PromptEncoder", "Vocabulary"]
