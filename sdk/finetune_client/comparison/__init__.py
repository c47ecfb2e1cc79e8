"""`finetune compare`: finds runs, ranks them, and plots their curves."""
