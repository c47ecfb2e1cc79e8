"""Language models: conversations, prompts with completions, and plain text."""
