"""Classification of one text, or of a pair."""
