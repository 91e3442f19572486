"""From texts, corpora and chats to tokens."""
