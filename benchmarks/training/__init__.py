"""Our trainer beside the stock Hugging Face Trainer."""
