"""From a file to rows of tokens: records, then examples, then the split, then rows."""
