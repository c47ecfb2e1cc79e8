"""What a recipe leaves in its output besides checkpoints. `docs/recipes.md` describes the files."""
