"""Structured output: which tokens may continue an answer, by llguidance."""

from samebits.grammar.compiler import GrammarCompiler
from samebits.grammar.matcher import Grammar, Masks, Matcher

__all__ = ["Grammar", "GrammarCompiler", "Masks", "Matcher"]
