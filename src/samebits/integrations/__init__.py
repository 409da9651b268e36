"""Adapters that put the ops inside other stacks."""
