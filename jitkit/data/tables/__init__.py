"""Files of tables become columns of numbers or text. `image_rows` and `named_columns` tell what those mean."""
