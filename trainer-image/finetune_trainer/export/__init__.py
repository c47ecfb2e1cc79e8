"""What a job leaves in its output, besides checkpoints. `docs/recipes.md` has the format."""
