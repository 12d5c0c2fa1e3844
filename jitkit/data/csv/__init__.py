"""Tables with one image in each row: `rows` splits the text, `columns` tells their meaning, `table` reads them."""
