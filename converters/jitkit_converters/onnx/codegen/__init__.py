"""The torch code and the module that the file becomes."""
