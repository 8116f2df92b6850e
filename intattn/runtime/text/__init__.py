"""Text to token ids and back: the tokenizer, the chat template and a reply's text."""
