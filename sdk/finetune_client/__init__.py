"""The `finetune` command. Its commands and flags are public; nothing that can be imported here is."""
