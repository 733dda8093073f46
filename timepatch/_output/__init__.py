"""Text, pictures and files made from a recording."""
