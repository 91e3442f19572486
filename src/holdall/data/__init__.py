"""People's own data as a model's inputs: tables, text, chats, images and arrays, read a batch at a time."""
