"""Classification in which a text can have any number of labels."""
