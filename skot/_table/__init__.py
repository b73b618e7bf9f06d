"""The user's tables as float arrays, and back: dtypes, labels, duplicates and folds. No torch."""
