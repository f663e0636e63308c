"""Tokenizers and their identity, and records -> marked tokens."""
