"""Reading labelled images, and fitting them to a model."""
