"""From files of raw text to tokens in the user's cache, for the dataset `documents`."""
