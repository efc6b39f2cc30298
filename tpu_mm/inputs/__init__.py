"""Text, chats and media -> token ids, items and placeholder ranges. All on the CPU."""
