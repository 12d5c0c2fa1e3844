"""Files of tables become named columns of numbers or text. Nothing here knows what the columns mean."""
